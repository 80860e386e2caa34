#include "engine/config/encoding.h"

#include <bit>
#include <cstdint>

#include "tessera/error.h"

namespace tessera::config {
namespace {

using namespace std::string_view_literals;

bool is_surrogate(char32_t code) { return code >= 0xD800 && code < 0xE000; }

int utf8_length(char32_t code) { return 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000); }

void append_code_point(std::string& text, char32_t code) {
  const int length = utf8_length(code);
  const unsigned lead = length == 1 ? 0 : 0xFF00U >> length;
  text += static_cast<char>(lead | code >> 6 * (length - 1));
  for (int i = length - 2; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

[[noreturn]] void refuse_encoding(const Origin& origin, const std::string& cause) {
  throw ConfigError(locate(origin, "", "the config " + cause + "; save it as UTF-8 text"));
}

std::string to_utf8(std::string_view bytes, const Origin& origin) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
    refuse_encoding(origin, "is in UTF-32");
  }
  // Without a mark, UTF-16 shows in the zero half of the first character.
  const bool little = bytes.starts_with("\xFF\xFE") || (bytes.size() > 1 && bytes[1] == '\0');
  const bool big = bytes.starts_with("\xFE\xFF") || bytes.starts_with('\0');
  if (!little && !big) return std::string(bytes);
  std::u16string units;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    units += static_cast<char16_t>(static_cast<uint8_t>(bytes[i + little]) << 8 |
                                   static_cast<uint8_t>(bytes[i + !little]));
  }
  std::string text;
  if (bytes.size() % 2 != 0 || !append_utf16(text, units)) {
    refuse_encoding(origin, "looks like UTF-16 but is damaged");
  }
  return text;
}

}  // namespace

std::string decode(std::string_view bytes, const Origin& origin) {
  const std::string raw = to_utf8(bytes, origin);
  if (raw.find('\0') != std::string::npos) refuse_encoding(origin, "holds zero bytes");
  std::string text;
  for (size_t i = raw.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < raw.size(); ++i) {
    if (raw[i] != '\r' || raw[i + 1] != '\n') text += raw[i] == '\r' ? '\n' : raw[i];
  }
  return text;
}

bool append_utf16(std::string& text, std::u16string_view units) {
  for (size_t i = 0; i < units.size(); ++i) {
    char32_t code = units[i];
    if (is_surrogate(code)) {
      if (code >= 0xDC00 || ++i == units.size() || (units[i] & 0xFC00) != 0xDC00) return false;
      code = 0x10000 + ((code - 0xD800) << 10) + (units[i] - 0xDC00);
    }
    append_code_point(text, code);
  }
  return true;
}

bool is_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<uint8_t>(text[i++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    char32_t code = lead & 0x7F >> length;
    for (int k = 1; k < length; ++k, ++i) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      code = code << 6 | (text[i] & 0x3F);
    }
    if (utf8_length(code) != length || is_surrogate(code) || code > 0x10FFFF) return false;
  }
  return true;
}

}  // namespace tessera::config
