#pragma once

#include "engine/files/file.h"

namespace tessera::files {

/// Throws FileError if the file is of a kind that people give by mistake for weights or their
/// description, such as a pickle.
void refuse_mistaken_kind(const InputFile& file);

/// Whether this folder holds the files that DeepSpeed saves under one tag.
bool is_deepspeed_tag(const std::filesystem::path& folder);
/// Throws FileError if `path` is such a folder, one of its files, or the folder above it.
void refuse_deepspeed(const std::filesystem::path& path);

/// What `git clone` leaves in the place of a large file where Git LFS is not installed.
bool is_lfs_pointer(const InputFile& file);
inline constexpr const char* kPullLfs = "fetch its content with `git lfs pull`";

}  // namespace tessera::files
