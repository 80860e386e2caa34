#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "engine/config/node.h"

// From a config's file to its text. Both functions throw `ConfigError`.
namespace tessera::config {

/// The bytes of a file or a pipe, or more than `kMaxBytes` of them.
std::string read_bytes(const std::filesystem::path& path);

/// As `files::clean_text`, and also for UTF-16 without a byte-order mark.
std::string decode(std::string_view bytes, const Origin& origin);

}  // namespace tessera::config
