#pragma once

#include <filesystem>
#include <unordered_map>

#include "engine/checkpoint/reader.h"
#include "engine/forms.h"
#include "engine/inventory.h"

namespace tessera {

/// Where rank 0 takes the model's first values from: files, a recipe, or the model itself.
class FirstValues {
 public:
  /// Opens `weights` unless it is empty, and throws unless it fills every parameter.
  FirstValues(const Inventory& inventory, const std::filesystem::path& weights, const LogSink& log);

  at::Tensor of(const ModelTensor& tensor) const;
  /// The one in which a buffer takes them.
  Form form_of(const ModelTensor& buffer) const;

 private:
  std::unordered_map<const c10::TensorImpl*, checkpoints::Stored> stored_;
  std::unordered_map<const c10::TensorImpl*, Form> forms_;
};

}  // namespace tessera
