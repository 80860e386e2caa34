#include "integrations/command/train/text_file.h"

#include <sys/stat.h>

#include "offload/host/limits.h"
#include "tests/files/raw_file.h"
#include "tests/models/files/support.h"

namespace tessera::test {
namespace {

using namespace std::string_literals;

struct TrainingText : ::testing::Test {
  std::string read(const std::string& bytes) const {
    return training::read_clean_text(scratch.put("text", bytes));
  }
  static std::string refusal(const std::filesystem::path& path) {
    return message_of<FileError>([&] { training::read_clean_text(path); });
  }

  Scratch scratch;
};

TEST_F(TrainingText, IsTheSameHoweverItWasSaved) {
  for (const std::string& saved :
       {"é\n😀\n"s, "\xef\xbb\xbfé\r\n😀\r\n"s, "é\r😀\r"s, utf16_bytes(u"\uFEFFé\r\n😀\r\n"),
        utf16_bytes(u"\uFEFFé\n😀\n", /*big_endian=*/true)}) {
    EXPECT_EQ(read(saved), "é\n😀\n");
  }
  EXPECT_EQ(read("caf\xe9"), "caf\xe9") << "bytes of any other encoding are learnt as they are";
}

TEST_F(TrainingText, OfAnotherKindIsNamed) {
  for (const auto& [bytes, kind] :
       {std::pair(utf16_bytes(u"plain"), "UTF-16 without"),
        {utf16_bytes(u"\uFEFFa\xD83D"), "damaged UTF-16"},
        {"\xff\xfe\0\0a\0\0\0"s, "UTF-32"},
        {"PAR1\x15\x04", "Parquet"},
        {"version https://git-lfs.github.com/spec/v1", "git lfs pull"}}) {
    EXPECT_THAT(refusal(scratch.put("text", bytes)), HasSubstr(kind));
  }
}

TEST_F(TrainingText, ThatIsEndlessOrLargerThanMemoryIsRefusedUnread) {
  const std::filesystem::path sparse = scratch.put("text", "a");
  std::filesystem::resize_file(sparse, 2 * offload::available_host_bytes());
  EXPECT_THAT(refusal(sparse), HasSubstr("larger than the free memory"));
  const std::filesystem::path fifo = scratch.path() / "pipe";
  ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
  for (const std::filesystem::path& path : {fifo, scratch.path(), {"/dev/zero"}}) {
    EXPECT_THAT(refusal(path), HasSubstr("not a regular file"));
  }
}

}  // namespace
}  // namespace tessera::test
