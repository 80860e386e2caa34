#pragma once

#include <filesystem>

#include "engine/checkpoint/reader.h"
#include "engine/inventory.h"

namespace tessera {

/// Where rank 0 takes the model's first values from: files, a recipe, or the model itself.
class FirstValues {
 public:
  /// Opens `weights` unless it is empty, and throws unless it fills every parameter.
  FirstValues(const Inventory& inventory, const std::filesystem::path& weights, const LogSink& log);

  at::Tensor of(const ModelTensor& tensor) const;

 private:
  const checkpoints::Stored* find(const ModelTensor& tensor) const;

  checkpoints::Catalogue stored_;
};

}  // namespace tessera
