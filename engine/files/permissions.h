#pragma once

#include <filesystem>

#include "engine/files/file.h"

namespace tessera::files {

/// Creates `path`, which must not exist, for writing. If there is a file at `replaced`, it gets
/// that one's mode and group, and otherwise what the umask allows. It then shuts out whomever one
/// of `sources` shuts out. On failure the result is empty, and `errno` says why.
Descriptor create_file(const std::filesystem::path& path, const std::filesystem::path& replaced,
                       const Sources& sources);

}  // namespace tessera::files
