#pragma once

#include <filesystem>

// DeepSpeed's checkpoints, which tessera knows by their files' names and cannot read.
namespace tessera::files {

/// Whether this folder holds the files that DeepSpeed saves under one tag.
bool is_deepspeed_tag(const std::filesystem::path& folder);

/// Throws FileError if `path` is such a folder, one of its files, or the folder above it.
void refuse_deepspeed(const std::filesystem::path& path);

}  // namespace tessera::files
