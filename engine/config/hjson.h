#pragma once

#include <string_view>

#include "engine/config/node.h"

// Hjson, the superset of JSON that DeepSpeed reads. Python's True, False and None are also taken.
// All functions throw `ConfigError`.
namespace tessera::config {

/// A whole config: an object, with or without its braces. `source` has the file's name, if any.
Node parse_document(std::string_view bytes, const Origin& source);

/// What `to_json` wrote of a config. Code may have made it larger than a file may be.
Node parse_saved(std::string_view text);

/// The value for `path`, as typed on a command line: bare text is a string whatever it holds.
Node parse_argument(std::string_view text, std::string_view path);

std::string too_deep_text();

}  // namespace tessera::config
