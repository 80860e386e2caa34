#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tessera {

/// Whether `pattern` fits all of `text`. `*` stands for any text and `?` for one character.
bool fits(std::string_view pattern, const std::string& text);

/// The outermost of `name` and the modules above it that `pattern` fits.
std::optional<std::string> fitting_part(std::string_view pattern, const std::string& name);

}  // namespace tessera
