#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "engine/files/weight_files.h"
#include "integrations/models/adapter_folder.h"
#include "integrations/models/companions.h"
#include "integrations/models/model_config.h"

namespace tessera::models {

/// Where a model came from. The paths are absolute.
struct ModelSource {
  /// Throws `UsageError` if an export to `target` would change it.
  void protect_from(const std::filesystem::path& target) const;

  std::filesystem::path folder;
  std::filesystem::path adapter = {};
  Companions companions = {};  ///< An export takes them along.
};

/// A Hugging Face folder whose files agree with its config.json, or an adapter's with such a base.
/// The files stay open. It makes every check of `from_pretrained` that needs no tensors.
struct ModelFolder {
  /// `base` is `PretrainedOptions::base`. Throws `UsageError`, or `FileError` for a damaged file.
  explicit ModelFolder(const std::filesystem::path& folder, const std::filesystem::path& base = {});

  std::optional<AdapterFolder> adapter;
  ModelSource source;
  ModelConfig config;
  std::shared_ptr<const files::WeightFiles> weights;
  /// By the model's name for a parameter, that in the files.
  std::map<std::string, std::string> stored_names;
  std::set<std::string> adapted_layers;
};

bool holds_adapter(const std::filesystem::path& folder);

}  // namespace tessera::models
