#include "engine/files/weight_files.h"

#include <gmock/gmock.h>

#include "tessera/error.h"
#include "tests/files/raw_file.h"
#include "tests/host/scratch.h"

namespace tessera::files {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Weights : public testing::Test, protected test::Scratch {
 protected:
  Weights() {
    put_shard("model/1.safetensors", "b", "BBb");
    put_shard("model/2.safetensors", "a", "AAa");
  }

  fs::path put_shard(const std::string& file, const std::string& name, const char* data) const {
    return put(file,
               test::raw_safetensors(
                   R"({")" + name + R"(":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}})", data));
  }

  fs::path put_index(const std::string& entries) const {
    return put("model/model.safetensors.index.json",
               R"({"metadata":{},"weight_map":{)" + entries + "}}");
  }

  static void expect_both_tensors(const fs::path& source) {
    const WeightFiles weights(source);
    EXPECT_THAT(weights.names(), ElementsAre("a", "b"));
    EXPECT_THAT(weights.find("a")->shape, ElementsAre(3));
    std::string slice(2, ' ');
    weights.read("a", 1, test::bytes_of(slice));
    EXPECT_EQ(slice, "Aa");
    weights.read("b", 1, test::bytes_of(slice));
    EXPECT_EQ(slice, "Bb");
  }

  static std::string refusal(const fs::path& source) {
    return test::message_of<FileError>([&] { const WeightFiles weights(source); });
  }

  fs::path folder = path() / "model";
};

TEST_F(Weights, ComeFromOneFile) {
  const WeightFiles weights(folder / "1.safetensors");
  EXPECT_THAT(weights.names(), ElementsAre("b"));
  EXPECT_EQ(weights.find("a"), nullptr);
  EXPECT_THAT(test::message_of<FileError>([&] { weights.read("a", 0, {}); }),
              HasSubstr("no tensor 'a'"));
}

TEST_F(Weights, ComeFromEveryVisibleFileOfAFolderWithoutAnIndex) {
  put("model/._1.safetensors", "resource fork");
  put("model/config.json", "{}");
  expect_both_tensors(folder);
}

TEST_F(Weights, ComeOnlyFromTheFilesThatAnIndexNames) {
  put_shard("model/consolidated.safetensors", "a", "xxx");
  expect_both_tensors(put_index(R"("a":"./2.safetensors","b":"1.safetensors")"));
  expect_both_tensors(folder);
}

TEST_F(Weights, ComeFromAWholeModelThatWasSavedOverShards) {
  put_shard("model/model.safetensors", "a", "AAa");
  put_index(R"("a":"2.safetensors","b":"1.safetensors")");
  EXPECT_THAT(WeightFiles(folder).names(), ElementsAre("a"));
  put_index(R"("a":"model.safetensors","b":"1.safetensors")");
  expect_both_tensors(folder);
}

TEST_F(Weights, AcceptAnIndexSavedOnWindows) {
  expect_both_tensors(put("model/index.json",
                          "\xef\xbb\xbf{\"weight_map\":{\r\n\"a\":\"2.safetensors\",\r\n\"b\":\"1."
                          "safetensors\"}}\r\n"));
}

TEST_F(Weights, RefuseAnIndexThatIsNotJsonInUtf8) {
  for (const std::string& wide : {test::utf16_bytes(u"\uFEFF{}"), test::utf16_bytes(u"{}")}) {
    EXPECT_THAT(refusal(put("model/index.json", wide)), HasSubstr("UTF-16"));
  }
  EXPECT_THAT(refusal(put("model/index.json", "version https://git-lfs.github.com/spec/v1\n")),
              HasSubstr("git lfs pull"));
}

TEST_F(Weights, FollowTheLinksOfAHuggingFaceCache) {
  put_index(R"("a":"2.safetensors","b":"1.safetensors")");
  fs::create_directory(path() / "blobs");
  int blob = 0;
  for (const char* name : {"1.safetensors", "2.safetensors", "model.safetensors.index.json"}) {
    const std::string target = "../blobs/" + std::to_string(blob++);
    fs::rename(folder / name, folder / target);
    fs::create_symlink(target, folder / name);
  }
  expect_both_tensors(folder);
}

TEST_F(Weights, RefuseAnIndexThatLeadsOutOfItsFolder) {
  const std::string outside = put_shard("outside.safetensors", "a", "xxx");
  for (const std::string& file :
       std::vector<std::string>{outside, "../outside.safetensors", "sub/../../outside.safetensors",
                                "2.safetensors\\u0000x", "", "..", std::string(4096, 'x')}) {
    EXPECT_THAT(refusal(put_index(R"("a":")" + file + '"')),
                HasSubstr("not a file inside its folder"))
        << file;
  }
}

TEST_F(Weights, RefuseAnIndexThatIsBrokenOrDisagreesWithItsFiles) {
  EXPECT_THAT(refusal(put_index(R"("a":"3.safetensors")")),
              HasSubstr("3.safetensors' cannot be opened"));
  EXPECT_THAT(refusal(put_index(R"("a":"1.safetensors")")), HasSubstr("lacks tensor 'a'"));
  EXPECT_THAT(refusal(put_index(R"("a":2)")), HasSubstr("maps 'a' to '2'"));
  EXPECT_THAT(refusal(put_index(R"("a":"1.safetensors","a":"2.safetensors")")), HasSubstr("twice"));
  EXPECT_THAT(refusal(put_index("")), HasSubstr("weight_map"));
  EXPECT_THAT(refusal(put("config.json", "{}")), HasSubstr("weight_map"));
  fs::resize_file(put_index(""), 100'000'001);
  EXPECT_THAT(refusal(folder), HasSubstr("limit of 100000000 bytes"));
}

TEST_F(Weights, RefuseANameInTwoFiles) {
  put_shard("model/3.safetensors", "a", "xxx");
  EXPECT_THAT(refusal(folder),
              AllOf(HasSubstr("2.safetensors"), HasSubstr("3.safetensors"), HasSubstr("'a'")));
}

TEST_F(Weights, RefuseAFolderWithoutOneClearSet) {
  EXPECT_THAT(refusal(put("old/pytorch_model.bin", "PK").parent_path()), HasSubstr("convert .bin"));
  put_index(R"("a":"2.safetensors")");
  put("model/other.safetensors.index.json", "{}");
  EXPECT_THAT(refusal(folder), HasSubstr("several"));
}

}  // namespace
}  // namespace tessera::files
