#include <gmock/gmock.h>
#include <sys/stat.h>

#include "engine/files/json_file.h"
#include "engine/files/safetensors.h"
#include "tessera/error.h"
#include "tests/files/raw_file.h"
#include "tests/host/scratch.h"

namespace tessera::files {
namespace {

using test::bytes_of;
using test::message_of;
using test::raw_safetensors;
using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

constexpr std::string_view kSampleData = "0123456789ab";
constexpr std::string_view kSampleHeader =
    R"({"a":{"dtype":"BF16","shape":[2,2],"data_offsets":[4,12]},"__metadata__":{"format":"pt"},)"
    R"("z":{"dtype":"F32","shape":[],"data_offsets":[0,4]},)"
    R"("none":{"dtype":"I64","shape":[0,3],"data_offsets":[4,4]}} )";

std::string one_tensor(const std::string& dtype, const std::string& shape,
                       const std::string& range) {
  return R"({"w":{"dtype":)" + dtype + R"(,"shape":)" + shape + R"(,"data_offsets":)" + range +
         "}}";
}

class Reader : public testing::Test, protected test::Scratch {
 protected:
  SafetensorsReader open(std::string_view content) const {
    return SafetensorsReader(put("model.safetensors", content));
  }

  void expect_refused(std::string_view content, const std::string& cause) const {
    EXPECT_THAT(message_of<FileError>([&] { open(content); }),
                AllOf(HasSubstr(path() / "model.safetensors"), HasSubstr(cause)));
  }

  void expect_header_refused(std::string_view header, const std::string& cause) const {
    expect_refused(raw_safetensors(header, "0123"), cause);
  }
};

TEST_F(Reader, ListsTensorsInFileOrderAndReadsSlices) {
  const auto reader = open(raw_safetensors(kSampleHeader, kSampleData));
  const int64_t start = 8 + kSampleHeader.size();
  EXPECT_THAT(reader.tensors(),
              ElementsAre(FieldsAre("z", "F32", ElementsAre(), start, 4),
                          FieldsAre("none", "I64", ElementsAre(0, 3), start + 4, 0),
                          FieldsAre("a", "BF16", ElementsAre(2, 2), start + 4, 8)));
  EXPECT_EQ(reader.metadata(), (Metadata{{"format", "pt"}}));
  EXPECT_EQ(reader.find("__metadata__"), nullptr);
  std::string slice(3, ' ');
  reader.read(*reader.find("a"), 5, bytes_of(slice));
  EXPECT_EQ(slice, "9ab");
  for (const int64_t offset : {int64_t{-1}, int64_t{2}, INT64_MAX}) {
    EXPECT_THROW(reader.read(*reader.find("z"), offset, bytes_of(slice)), UsageError);
  }
}

TEST_F(Reader, AcceptsWhatOtherWritersProduce) {
  EXPECT_TRUE(open(raw_safetensors(R"({"__metadata__":null})")).tensors().empty());
  EXPECT_EQ(
      open(raw_safetensors(one_tensor(R"("F4","extra":1)", "[4]", "[0,2]"), "01")).find("w")->bytes,
      2);
}

TEST_F(Reader, RefusesAFileCutAtAnyByteOrExtended) {
  const std::string file = raw_safetensors(kSampleHeader, kSampleData);
  for (size_t size = 0; size < file.size(); ++size)
    expect_refused(file.substr(0, size), "truncated");
  expect_refused(file + "x", "too long");
}

TEST_F(Reader, NoticesAFileCutAfterOpening) {
  const auto reader = open(raw_safetensors(kSampleHeader, kSampleData));
  std::filesystem::resize_file(reader.path(), reader.find("a")->offset + 1);
  std::string data(8, ' ');
  EXPECT_THAT(message_of<FileError>([&] { reader.read(*reader.find("a"), 0, bytes_of(data)); }),
              HasSubstr("truncated"));
}

TEST_F(Reader, ShowsHowAnotherKindOfFileStartsAndNamesTheLikelyRemedies) {
  for (const char* words : {"not a safetensors file", "'version https://git-lfs", "git lfs pull"}) {
    expect_refused("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", words);
  }
  expect_refused("PK\x03\x04........archive/data.pkl", "torch.save");
}

TEST_F(Reader, NamesAFileOfDeepSpeeds) {
  const auto states = put("mp_rank_00_model_states.pt", "PK\x03\x04........archive/data.pkl");
  EXPECT_THAT(message_of<FileError>([&] { const SafetensorsReader reader(states); }),
              HasSubstr("holds a DeepSpeed checkpoint"));
}

TEST_F(Reader, RefusesWhatIsNotAFileWithoutWaiting) {
  ASSERT_EQ(mkfifo((path() / "pipe").c_str(), 0600), 0);
  const auto refusal = [&](const char* name) {
    return message_of<FileError>([&] { const SafetensorsReader reader(path() / name); });
  };
  EXPECT_THAT(refusal("pipe"), HasSubstr("not a regular file"));
  EXPECT_THAT(refusal("."), HasSubstr("not a regular file"));
  EXPECT_THAT(refusal("missing"), HasSubstr("cannot be opened"));
}

TEST_F(Reader, RefusesBrokenJson) {
  for (const char* header : {"", "{", "{} x", "{\"\xff\":1}", R"({"w":1e999})"}) {
    expect_header_refused(header, "invalid JSON");
  }
  expect_header_refused(std::string_view("{}\0x", 4), "zero byte");
  expect_header_refused("[]", "not an object");
  expect_header_refused(R"({"w":{},"\u0077":{}})", "names 'w' twice");
  expect_header_refused(R"({"__metadata__":{"step":3}})", "names to strings");
  expect_header_refused(R"({"__metadata__":["a"]})", "names to strings");
}

TEST_F(Reader, RefusesHeadersPastItsLimits) {
  expect_header_refused(R"({"w":)" + std::string(100'000, '['), "deeper than the limit");
  std::string zeros = "[0";
  for (int i = 0; i < 64; ++i) zeros += ",0";
  expect_header_refused(one_tensor(R"("U8")", zeros + "]", "[0,0]"), "64 dimensions");
  for (int i = 0; i < kMaxJsonValues; ++i) zeros += ",0";
  expect_header_refused(zeros, "JSON values");
  expect_refused(std::string(8, '\x7f') + "{}", "limit of 100000000 bytes");
}

TEST_F(Reader, RefusesImpossibleTensors) {
  const std::string f32 = R"("F32")";
  expect_header_refused(R"({"w":3})", "'w' has no dtype");
  expect_header_refused(one_tensor("4", "[1]", "[0,4]"), "no dtype");
  expect_header_refused(one_tensor(R"("F31")", "[1]", "[0,4]"), "unknown dtype 'F31'");
  expect_header_refused(one_tensor(R"("F4")", "[9]", "[0,4]"), "whole bytes");
  for (const char* shape : {"1", "[-1]", "[1.0]", "[[1]]", "[9223372036854775808]"}) {
    expect_header_refused(one_tensor(f32, shape, "[0,4]"), "no valid shape");
  }
  for (const char* shape : {"[4611686018427387905]", "[0,4294967296,4294967296]"}) {
    expect_header_refused(one_tensor(f32, shape, "[0,4]"), "impossible shape");
  }
  for (const char* range : {"[]", "[0,4,8]", "[-4,0]", "[0,18446744073709551615]"}) {
    expect_header_refused(one_tensor(f32, "[1]", range), "no valid data_offsets");
  }
  expect_header_refused(one_tensor(f32, "[2]", "[0,4]"),
                        "4 bytes where its dtype and shape need 8");
  expect_header_refused(one_tensor(f32, "[1]", "[4,0]"), "-4 bytes");
  expect_header_refused(one_tensor(R"("U8")", "[3]", "[1,4]"), "gap");
  expect_header_refused(
      one_tensor(f32, "[1]", R"([0,4]},"v":{"dtype":"U8","shape":[1],"data_offsets":[3,4])"),
      "'v' overlaps");
}

TEST_F(Reader, KeepsMessagesShortAndPrintable) {
  const std::string header = R"({"\u009b\n)" + std::string(100'000, 'x') + R"(":0})";
  EXPECT_THAT(message_of<FileError>([&] { open(raw_safetensors(header)); }),
              AllOf(HasSubstr("'??xxx"), testing::SizeIs(testing::Lt(1000))));
}

}  // namespace
}  // namespace tessera::files
