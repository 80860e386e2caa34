#pragma once

#include "engine/files/file.h"

namespace tessera::files {

/// Throws FileError if the file is of a kind that people give by mistake for weights or their
/// description, such as a pickle.
void refuse_mistaken_kind(const InputFile& file);

/// What `git clone` leaves in the place of a large file where Git LFS is not installed.
bool is_lfs_pointer(const InputFile& file);
inline constexpr const char* kPullLfs = "fetch its content with `git lfs pull`";

}  // namespace tessera::files
