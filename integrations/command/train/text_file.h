#pragma once

#include <filesystem>
#include <string>

namespace tessera::training {

/// Training text, through `files::clean_text`. Throws `FileError`, also for a file that is not
/// UTF-8 text or does not fit in memory.
std::string read_clean_text(const std::filesystem::path& path);

}  // namespace tessera::training
