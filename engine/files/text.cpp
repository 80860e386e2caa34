#include "engine/files/text.h"

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <boost/locale/utf.hpp>
#include <cstdint>
#include <iterator>

namespace tessera::files {
namespace {

namespace conv = boost::locale::conv;
using boost::locale::utf::is_valid_codepoint;
using Utf8 = boost::locale::utf::utf_traits<char>;

size_t valid_utf8_bytes(std::string_view text) {
  for (auto at = text.begin(); at != text.end();) {
    const size_t valid = at - text.begin();
    if (!is_valid_codepoint(Utf8::decode(at, text.end()))) return valid;
  }
  return text.size();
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
  if (bytes.starts_with(kUtf8Mark)) bytes.erase(0, kUtf8Mark.size());
  if (bytes.find('\r') != std::string::npos) unify_line_ends(bytes);
  return bytes;
}

std::optional<std::string> why_not_text(std::string_view bytes) {
  // Zero bytes are valid UTF-8, and all that sets UTF-16 without a mark apart from it.
  const size_t valid = valid_utf8_bytes(bytes.substr(0, bytes.find('\0')));
  if (valid == bytes.size()) return std::nullopt;
  const auto line = 1 + std::ranges::count(bytes.substr(0, valid), '\n');
  return "is not UTF-8 text: line " + std::to_string(line) + " has the byte " +
         std::to_string(static_cast<uint8_t>(bytes[valid])) +
         ", so it may be UTF-16, Latin-1, or a compressed or binary file";
}

std::optional<std::string> utf16_to_utf8(std::u16string_view units) try {
  return conv::utf_to_utf<char>(units.data(), units.data() + units.size(), conv::stop);
} catch (const conv::conversion_error&) {
  return std::nullopt;
}

bool is_utf8(std::string_view text) { return valid_utf8_bytes(text) == text.size(); }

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
