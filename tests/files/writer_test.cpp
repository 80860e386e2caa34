#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "engine/files/safetensors.h"
#include "tessera/error.h"
#include "tests/files/raw_file.h"
#include "tests/host/scratch.h"

namespace tessera::files {
namespace {

using test::message_of;
using test::random_bytes;
using testing::HasSubstr;

class Writer : public testing::Test, protected test::Scratch {
 protected:
  std::string content() const {
    std::ifstream stream(file, std::ios::binary);
    return {std::istreambuf_iterator<char>(stream), {}};
  }
  int64_t files_present() const {
    return std::distance(std::filesystem::directory_iterator(path()), {});
  }

  std::filesystem::path file = path() / "out.safetensors";
};

TEST_F(Writer, ProducesTheFormatByteForByteOverAnOlderFileAndAKilledRun) {
  put("out.safetensors", "older");
  put("out.safetensors.partial", std::string(1000, 'x'));
  SafetensorsWriter writer(file, {{"w", "F16", {1, 2}}}, {{"k", "v"}});
  std::string data = "abcd";
  writer.append(test::bytes_of(data));
  EXPECT_EQ(content(), "older");
  writer.finish();
  EXPECT_EQ(
      content(),
      test::raw_safetensors(
          R"({"__metadata__":{"k":"v"},"w":{"data_offsets":[0,4],"dtype":"F16","shape":[1,2]}}       )",
          data));
  EXPECT_EQ(files_present(), 1);
}

TEST_F(Writer, RoundTripsOddNamesAndPiecesThatIgnoreTensorBoundaries) {
  const Metadata metadata{{"note", "a \"quote\"\n\\ \xc3\xa9"}};
  SafetensorsWriter writer(file,
                           {{"z\"},\n", "BOOL", {3}},
                            {"", "F64", {}},
                            {"empty", "I64", {2, 0}},
                            {"large", "BF16", {25, 1 << 20}}},
                           metadata);
  const auto data = random_bytes(3 + 8 + (50 << 20), 1);
  for (std::span rest(data); !rest.empty();) {
    const size_t count = std::min(rest.size(), 5 + data.size() - rest.size());
    writer.append(rest.first(count));
    rest = rest.subspan(count);
  }
  writer.finish();

  const SafetensorsReader reader(file);
  EXPECT_EQ(reader.metadata(), metadata);
  ASSERT_EQ(reader.tensors().size(), 4);
  std::vector<std::byte> read(data.size());
  int64_t done = 0;
  for (const TensorInfo& tensor : writer.tensors()) {
    const TensorInfo& found = *reader.find(tensor.name);
    EXPECT_THAT(found, testing::FieldsAre(tensor.name, tensor.dtype, tensor.shape, tensor.offset,
                                          tensor.bytes));
    reader.read(found, 0, std::span(read).subspan(done, found.bytes));
    done += found.bytes;
  }
  EXPECT_TRUE(read == data);
}

TEST_F(Writer, WritesAFileWithoutTensors) {
  SafetensorsWriter(file, {}).finish();
  EXPECT_EQ(content(), test::raw_safetensors("{}      "));
}

TEST_F(Writer, RefusesTooLittleOrTooMuchAndRemovesAnUnfinishedFile) {
  {
    SafetensorsWriter writer(file, {{"w", "U8", {10}}});
    writer.append(random_bytes(7, 1));
    EXPECT_THAT(message_of<UsageError>([&] { writer.append(random_bytes(4, 1)); }),
                HasSubstr("1 bytes more"));
    EXPECT_THAT(message_of<UsageError>([&] { writer.finish(); }), HasSubstr("lacks 3 bytes"));
  }
  EXPECT_EQ(files_present(), 0);
}

TEST_F(Writer, RefusesTensorsThatNoReaderWouldAccept) {
  const auto refusal = [&](const std::vector<TensorInfo>& tensors) {
    return message_of<UsageError>([&] { const SafetensorsWriter writer(file, tensors); });
  };
  EXPECT_THAT(refusal({{"w", "U8", {1}}, {"w", "U8", {1}}}), HasSubstr("named twice"));
  EXPECT_THAT(refusal({{"__metadata__", "U8", {1}}}), HasSubstr("reserved"));
  EXPECT_THAT(refusal({{"w", "float", {1}}}), HasSubstr("unknown dtype"));
  EXPECT_THAT(refusal({{"w", "U8", {-1}}}), HasSubstr("impossible shape"));
  EXPECT_THAT(refusal({{"\xff", "U8", {1}}}), HasSubstr("UTF-8"));
  EXPECT_EQ(files_present(), 0);
}

TEST_F(Writer, NamesAPathThatItCannotWrite) {
  for (const auto& bad : {path(), path() / "missing/out.safetensors"}) {
    EXPECT_THAT(message_of<FileError>([&] { const SafetensorsWriter writer(bad, {}); }),
                HasSubstr(bad));
  }
}

TEST_F(Writer, KeepsTheOlderFileWhenTheDiskFills) {
  put("out.safetensors", "older");
  for (const rlim_t room : {20, 5000}) {
    const std::string message = message_of<FileError>([&] {
      const test::FullDisk full(room);
      SafetensorsWriter writer(file, {{"w", "U8", {9000}}});
      writer.append(random_bytes(9000, 1));
      writer.finish();
    });
    EXPECT_THAT(message, testing::AllOf(HasSubstr(file), HasSubstr("free space")));
    EXPECT_EQ(content(), "older");
    EXPECT_EQ(files_present(), 1);
  }
}

}  // namespace
}  // namespace tessera::files
