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
  for (const std::string& saved : {"é\n😀\n"s, "\xef\xbb\xbfé\r\n😀\r\n"s, "é\r😀\r"s}) {
    EXPECT_EQ(read(saved), "é\n😀\n");
  }
}

TEST_F(TrainingText, ThatIsNotUtf8IsRefusedWithItsPlaceAndTheRemedy) {
  for (const auto& [bytes, place] : {std::pair(utf16_bytes(u"plain"), "line 1 has the byte 0,"),
                                     {utf16_bytes(u"\uFEFFplain"), "line 1 has the byte 255,"},
                                     {"tea\r\ncaf\xe9\r\n", "line 2 has the byte 233,"},
                                     {"\x1f\x8b\x08", "line 1 has the byte 139,"}}) {
    EXPECT_THAT(refusal(scratch.put("text", bytes)),
                ::testing::AllOf(HasSubstr(place), HasSubstr("UTF-16"), HasSubstr("in UTF-8")));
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
