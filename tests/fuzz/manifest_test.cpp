#include "engine/checkpoint/manifest.h"

#include <gmock/gmock.h>

#include <cmath>

#include "engine/checkpoint/publishing.h"
#include "tessera/error.h"
#include "tests/files/raw_file.h"
#include "tests/host/scratch.h"

namespace tessera::checkpoints {
namespace {

using testing::AllOf;
using testing::HasSubstr;

struct ACheckpointFolder : testing::Test, test::Scratch {
  /// Of a sealed manifest that has `value` at `place`.
  std::string refusal(const std::string& place, const Json& value) const {
    Json changed = manifest;
    changed[Json::json_pointer(place)] = value;
    put("step1/manifest.json", seal(changed));
    return test::message_of<FileError>([&] { Manifest(path() / "step1").model(0); });
  }

  const Json manifest = Json::parse(R"({
    "version": 1, "sequence": 7, "ranks": [{}], "parameters": [{"names": ["w"]}], "buffers": [],
    "tensors": {"weights/w": {"shape": [2, 2], "pieces": [
      {"rank": 0, "begin": 0, "end": 4, "dtype": "F32", "checksums": ["0"]}]}}})");
};

TEST(AManifestsNumber, MayBeAWordOnlyIfItIsNotFinite) {
  for (const double number : {0.1, HUGE_VAL, -HUGE_VAL})
    EXPECT_EQ(to_double(from_double(number)), number);
  for (const double number : {NAN, -NAN}) EXPECT_TRUE(std::isnan(to_double(from_double(number))));
  EXPECT_THROW(to_double("x"), Json::exception);
}

TEST_F(ACheckpointFolder, ThatStaysLockedIsRefusedAfterTheTimeOut) {
  const auto lock = [&] { const RootLock held(path(), std::chrono::milliseconds(20)); };
  {
    const RootLock other(path(), {});
    EXPECT_THAT(test::message_of<FileError>(lock), HasSubstr("stays locked"));
  }
  EXPECT_NO_THROW(lock());
}

TEST_F(ACheckpointFolder, FollowsALatestThatWasWrittenByHand) {
  put("step1/manifest.json", "");
  for (const std::string& text :
       {std::string("step1\n"), {" step1/\n\n"}, {"\xef\xbb\xbfstep1 \r\n"}}) {
    put("latest", text);
    EXPECT_EQ(find_checkpoint(path()), path() / "step1");
  }
  for (const auto& [text, cause] :
       {std::pair<std::string, std::string>("step2", "names 'step2', and there is no"),
        {"", "no tag"},
        {"step1\nstep2", "no tag"},
        {"step1" + std::string(4096, ' '), "no tag"},
        {test::utf16_bytes(u"\uFEFFstep1\r\n"), "UTF-8"},
        {test::utf16_bytes(u"step1"), "UTF-8"}}) {
    put("latest", text);
    EXPECT_THAT(test::message_of<FileError>([&] { find_checkpoint(path()); }),
                AllOf(HasSubstr("latest"), HasSubstr(cause)));
  }
}

TEST_F(ACheckpointFolder, HasAManifestThatSurvivesAnEditorsMarkAndLineEnds) {
  const std::string text = seal(manifest);
  const std::string bare = text.substr(0, text.size() - 1);
  for (const std::string& saved : {bare, "\xef\xbb\xbf" + bare + "\r\n\r\n"}) {
    EXPECT_EQ(Manifest(put("step1/manifest.json", saved).parent_path()).sequence(), 7);
  }
}

TEST_F(ACheckpointFolder, WithAnImpossibleManifestIsRefusedAndLeftAlone) {
  const std::string tensor = "/tensors/weights~1w/";
  EXPECT_THAT(refusal(tensor + "shape", std::vector(65, 1)), HasSubstr("limit of 64 dimensions"));
  EXPECT_THAT(refusal(tensor + "shape", {1L << 32, 1L << 32}), HasSubstr("impossible shape"));
  EXPECT_THAT(refusal(tensor + "order", {0, 0}), HasSubstr("impossible shape"));
  EXPECT_THAT(refusal(tensor + "pieces/0/end", 1e300), HasSubstr("impossible number"));
  EXPECT_THAT(refusal(tensor + "pieces/0/rank", 1), HasSubstr("impossible number"));
  EXPECT_THAT(refusal(tensor + "pieces/0/end", 3), HasSubstr("cannot be"));
  EXPECT_THAT(refusal(tensor + "pieces/0/dtype", "F4"), HasSubstr("cannot be"));
  EXPECT_THAT(refusal("/parameters/0/names/0", "v"), HasSubstr("lacks the tensor 'weights/v'"));
  EXPECT_THAT(refusal("/sequence", "7"), HasSubstr("its sequence"));
  const fs::path shard = put("step1/" + shard_name(0, 7), "");
  put("step1/tessera-unfinished", "");
  tidy(path());
  EXPECT_TRUE(fs::exists(shard));
}

}  // namespace
}  // namespace tessera::checkpoints
