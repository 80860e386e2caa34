#pragma once

#include <string>
#include <string_view>

#include "engine/config/node.h"

namespace tessera::config {

/// A file's bytes as text without a byte-order mark, with "\n" for every line end, and with UTF-16
/// turned into UTF-8. Throws a `ConfigError` for what is not text.
std::string decode(std::string_view bytes, const Origin& origin);

/// Appends UTF-16 code units as UTF-8. Returns false at half a surrogate pair.
bool append_utf16(std::string& text, std::u16string_view units);

bool is_utf8(std::string_view text);

}  // namespace tessera::config
