#include "engine/files/text.h"

#include <boost/locale/utf.hpp>
#include <cstdint>
#include <iterator>
#include <utility>

namespace tessera::files {
namespace {

using namespace std::string_view_literals;
using boost::locale::utf::is_valid_codepoint;
using Utf8 = boost::locale::utf::utf_traits<char>;
using Utf16 = boost::locale::utf::utf_traits<char16_t>;

std::string decode_marked_utf16(std::string_view bytes) {
  const size_t high = bytes.starts_with(kUtf16BigMark) ? 0 : 1;
  std::u16string units(bytes.size() / 2, 0);
  for (size_t i = 0; i < units.size(); ++i) {
    units[i] = static_cast<uint8_t>(bytes[2 * i + high]) << 8 |
               static_cast<uint8_t>(bytes[2 * i + 1 - high]);
  }
  std::optional<std::string> text = utf16_to_utf8(units);
  if (!text || bytes.size() % 2 != 0) throw EncodingFlaw("is damaged UTF-16 text");
  return *std::move(text);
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

std::string clean_text(std::string bytes) {
  if (bytes.starts_with("\xff\xfe\0\0"sv) || bytes.starts_with("\0\0\xfe\xff"sv)) {
    throw EncodingFlaw("is UTF-32 text");
  }
  if (bytes.starts_with(kUtf16LittleMark) || bytes.starts_with(kUtf16BigMark)) {
    bytes = decode_marked_utf16(bytes);
  }
  if (bytes.starts_with(kUtf8Mark)) bytes.erase(0, kUtf8Mark.size());
  if (bytes.find('\r') != std::string::npos) unify_line_ends(bytes);
  return bytes;
}

std::optional<std::string> utf16_to_utf8(std::u16string_view units) {
  std::string text;
  for (auto at = units.begin(); at != units.end();) {
    const auto code = Utf16::decode(at, units.end());
    if (!is_valid_codepoint(code)) return std::nullopt;
    Utf8::encode(code, std::back_inserter(text));
  }
  return text;
}

bool is_utf8(std::string_view text) {
  for (auto at = text.begin(); at != text.end();) {
    if (!is_valid_codepoint(Utf8::decode(at, text.end()))) return false;
  }
  return true;
}

std::string shortened(std::string_view text, size_t most_bytes) {
  std::string shown;
  for (auto at = text.begin(); at != text.end();) {
    if (shown.size() >= most_bytes) return shown + "...";
    const auto start = at;
    const auto code = Utf8::decode(at, text.end());
    if (!is_valid_codepoint(code)) at = start + 1;
    const bool prints = is_valid_codepoint(code) && code >= ' ' && (code < 0x7f || code > 0x9f);
    Utf8::encode(prints ? code : '?', std::back_inserter(shown));
  }
  return shown;
}

}  // namespace tessera::files
