#pragma once

#include <filesystem>
#include <string>

namespace tessera::training {

/// The text of a file, however it was saved: a byte-order mark is dropped, UTF-16 becomes UTF-8,
/// and every line end becomes "\n". Throws `FileError`.
std::string read_clean_text(const std::filesystem::path& path);

}  // namespace tessera::training
