#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "engine/files/file.h"

namespace tessera::models {

/// A model's tokenizer, chat templates and generation settings, by their paths in its folder.
using Companions = std::map<std::filesystem::path, std::shared_ptr<const files::InputFile>>;

Companions open_companions(const std::filesystem::path& folder);

/// Removes from `folder` those that `kept` lacks. `transformers` would mix those of an earlier
/// export with the new ones.
void remove_other_companions(const std::filesystem::path& folder, const Companions& kept);

}  // namespace tessera::models
