#include "integrations/train/text_file.h"

#include <array>
#include <boost/locale/encoding_utf.hpp>
#include <string_view>

#include "engine/files/file.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

using namespace std::string_view_literals;

struct ForeignFormat {
  std::string_view start;
  std::string_view name;
};

constexpr std::array<ForeignFormat, 6> kForeignFormats = {{
    {"\xff\xfe\0\0"sv, "UTF-32 text"},
    {"\0\0\xfe\xff"sv, "UTF-32 text"},
    {"\x1f\x8b\x08"sv, "a gzip archive"},
    {"\x28\xb5\x2f\xfd"sv, "a zstd archive"},
    {"PK\x03\x04"sv, "a zip archive or an Office document"},
    {"%PDF-"sv, "a PDF document"},
}};

[[noreturn]] void refuse_data(const std::filesystem::path& path, const std::string& cause) {
  throw FileError(path.string() + " " + cause);
}

/// Without a byte-order mark, UTF-16 shows in the zero byte that goes with each ASCII character.
bool looks_like_utf16(std::string_view bytes) {
  const std::string_view head = bytes.substr(0, 4096);
  std::array<int64_t, 2> zeros = {};
  for (size_t i = 0; i < head.size(); ++i) zeros[i % 2] += head[i] == '\0' ? 1 : 0;
  return 16 * std::abs(zeros[0] - zeros[1]) > static_cast<int64_t>(head.size());
}

std::string decode_utf16(const std::filesystem::path& path, std::string_view bytes) {
  const size_t high = bytes.starts_with("\xfe\xff") ? 0 : 1;
  std::u16string units(bytes.size() / 2, 0);
  for (size_t i = 0; i < units.size(); ++i) {
    units[i] = static_cast<uint8_t>(bytes[2 * i + high]) << 8 |
               static_cast<uint8_t>(bytes[2 * i + 1 - high]);
  }
  namespace conv = boost::locale::conv;
  try {
    if (bytes.size() % 2 != 0) throw conv::conversion_error();
    return conv::utf_to_utf<char>(units, conv::stop);
  } catch (const conv::conversion_error&) {
    refuse_data(path, "is damaged UTF-16 text; save it again as UTF-8");
  }
}

void unify_line_ends(std::string& text) {
  size_t kept = 0;
  bool after_return = false;
  for (const char c : text) {
    if (c != '\n' || !after_return) text[kept++] = c == '\r' ? '\n' : c;
    after_return = c == '\r';
  }
  text.resize(kept);
}

}  // namespace

std::string read_clean_text(const std::filesystem::path& path) {
  const files::InputFile file(path);
  std::string text = file.read_text(0, file.size());
  for (const ForeignFormat& format : kForeignFormats) {
    if (text.starts_with(format.start)) {
      refuse_data(path, "is " + std::string(format.name) + "; save its text as UTF-8");
    }
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    text = decode_utf16(path, text);
  } else if (looks_like_utf16(text)) {
    refuse_data(path, "looks like UTF-16 without a byte-order mark; save it as UTF-8");
  }
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  unify_line_ends(text);
  return text;
}

}  // namespace tessera::training
