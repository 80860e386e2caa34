#pragma once

#include <cstdint>
#include <filesystem>

namespace tessera::models {

struct FolderSummary {
  int64_t vocab = 0;
  int64_t positions = 0;
};

/// Makes every check of `from_pretrained` that needs no tensors. Throws `UsageError`, or
/// `FileError` for a damaged file.
FolderSummary summarize_folder(const std::filesystem::path& folder);

}  // namespace tessera::models
