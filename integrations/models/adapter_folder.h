#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "engine/files/weight_files.h"
#include "integrations/models/specs.h"

namespace tessera::models {

/// A LoRA adapter as PEFT saves it.
struct AdapterFolder {
  static constexpr const char* kConfig = "adapter_config.json";
  static constexpr const char* kWeights = "adapter_model.safetensors";

  /// Throws `UsageError` for another kind of adapter, and `FileError` for a damaged file.
  explicit AdapterFolder(const std::filesystem::path& folder);

  /// The layers of that model that it adapts. Throws `UsageError` unless all its tensors fit.
  std::set<std::string> layers_in(const ModelSpec& spec) const;

  /// PEFT's name for a parameter such as "lm_head.lora_A".
  static std::string stored_name(const std::string& parameter);
  /// The text of `kConfig`.
  static std::string config_for(const AdapterShape& shape, const std::string& base,
                                const std::set<std::string>& targets, bool weights_are_transposed);

  std::filesystem::path path;
  AdapterShape shape;
  std::string base;  ///< A folder, or a name on a hub.
  std::shared_ptr<const files::WeightFiles> weights;
};

}  // namespace tessera::models
