#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

// Text is UTF-8.
namespace tessera::files {

inline constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
inline constexpr std::string_view kSaveAsUtf8 = "save it as plain text in UTF-8";

/// Drops a byte-order mark and makes every line end "\n". Other bytes stay as they are.
std::string clean_text(std::string bytes);

/// Nothing for UTF-8 without zero bytes. Otherwise the place and the likely causes, in words that
/// go on from the file's name: "is not UTF-8 text: line 3 has ...".
std::optional<std::string> why_not_text(std::string_view bytes);

/// For the \u escapes of a string. Nothing if there is half a surrogate pair.
std::optional<std::string> utf16_to_utf8(std::u16string_view units);

bool is_utf8(std::string_view text);

/// For a message: about `most_bytes` of `text`, with "?" for control characters and for what is not
/// UTF-8, and "..." if there is more.
std::string shortened(std::string_view text, size_t most_bytes);

}  // namespace tessera::files
