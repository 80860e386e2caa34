#pragma once

#include <string_view>

// Each target takes any bytes through a parser and whatever uses its result, and returns whether
// they were accepted. A refusal of the documented type is caught. Any other exception is a fault,
// and so is the `std::logic_error` of a broken promise.
namespace tessera::fuzz {

/// A config, then any number of lines that start with "--set ".
bool config_target(std::string_view input);
/// A header, a line "--" and the data; without that line, the file's own bytes.
bool safetensors_target(std::string_view input);
/// Between lines "--": `latest`, a manifest, and the header and data of rank 0's and rank 1's file.
bool manifest_target(std::string_view input);
/// A token file.
bool tokens_target(std::string_view input);
/// A model's config.json, then a line "--" and an index of its weights.
bool model_target(std::string_view input);
/// The JSON of a .pt2 file's program, then a line "--" and that of its weights.
bool exported_target(std::string_view input);

}  // namespace tessera::fuzz
