#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "tessera/error.h"

// Text as people and their editors save it.
namespace tessera::files {

inline constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
inline constexpr std::string_view kUtf16LittleMark = "\xff\xfe";
inline constexpr std::string_view kUtf16BigMark = "\xfe\xff";
inline constexpr std::string_view kSaveAsUtf8 = "save it as UTF-8";

/// Its message goes on from the name of the text: "is UTF-32 text".
class EncodingFlaw : public Error {
 public:
  using Error::Error;
};

/// Drops a byte-order mark, turns UTF-16 that has one into UTF-8, and makes every line end "\n".
/// Other bytes stay as they are. Throws `EncodingFlaw` for UTF-32 and for damaged UTF-16.
std::string clean_text(std::string bytes);

/// Nothing if there is half a surrogate pair.
std::optional<std::string> utf16_to_utf8(std::u16string_view units);

bool is_utf8(std::string_view text);

/// For a message: about `most_bytes` of `text`, with "?" for control characters and for what is not
/// UTF-8, and "..." if there is more.
std::string shortened(std::string_view text, size_t most_bytes);

}  // namespace tessera::files
