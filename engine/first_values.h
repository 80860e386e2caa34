#pragma once

#include <filesystem>
#include <optional>

#include "engine/files/weight_files.h"
#include "engine/inventory.h"

namespace tessera {

/// Where rank 0 takes the model's first values from: files, a recipe, or the model itself.
class FirstValues {
 public:
  /// Opens `weights` unless it is empty, and throws unless it fills every parameter.
  FirstValues(const Inventory& inventory, const std::filesystem::path& weights, const LogSink& log);

  at::Tensor of(const ModelTensor& tensor) const;

 private:
  const files::TensorInfo* find(const ModelTensor& tensor) const;

  std::optional<files::WeightFiles> files_;
};

}  // namespace tessera
