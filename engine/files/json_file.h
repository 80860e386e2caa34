#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>

#include "engine/files/file.h"

namespace tessera::files {

inline constexpr int64_t kMaxJsonBytes = 100'000'000;  ///< The safetensors format's own limit.
inline constexpr int64_t kMaxJsonValues = 10'000'000;
inline constexpr int64_t kMaxJsonDepth = 32;

/// Parses a part of a file that holds one JSON object. Throws FileError for anything else, for a
/// repeated key, and past the limits above.
nlohmann::json read_json_object(const InputFile& file, int64_t offset, int64_t bytes);

/// Throws FileError if the file is of a kind that people give by mistake, such as a Git LFS
/// pointer.
void refuse_mistaken_kind(const InputFile& file);

}  // namespace tessera::files
