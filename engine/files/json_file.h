#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "engine/files/file.h"

namespace tessera::files {

inline constexpr int64_t kMaxJsonBytes = 100'000'000;  ///< The safetensors format's own limit.
inline constexpr int64_t kMaxJsonValues = 10'000'000;
inline constexpr int64_t kMaxJsonDepth = 32;

/// The clean text of a file that should hold JSON. Throws FileError past the limit above.
std::string read_json_text(const InputFile& file);

/// Parses one JSON object from the file at `path`. Throws FileError for anything else, for a
/// repeated key, and past the limits above.
nlohmann::json parse_json_object(const std::filesystem::path& path, const std::string& text,
                                 int64_t max_depth = kMaxJsonDepth);

}  // namespace tessera::files
