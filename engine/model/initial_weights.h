#pragma once

#include <filesystem>
#include <unordered_map>

#include "engine/checkpoint/reader.h"
#include "engine/model/model.h"
#include "engine/model/tensor_meta.h"

namespace tessera {

/// Where rank 0 takes the model's initial weights and buffers from: files, a recipe, or the model
/// itself.
class InitialWeights {
 public:
  /// Opens `weights` unless it is empty, and throws unless it fills every parameter.
  InitialWeights(const Model& model, const std::filesystem::path& weights, const LogSink& log);

  at::Tensor of(const ModelTensor& tensor) const;
  /// The buffer's initial shape and dtype.
  TensorMeta meta_of(const ModelTensor& buffer) const;

 private:
  std::unordered_map<const c10::TensorImpl*, checkpoints::Stored> stored_;
  std::unordered_map<const c10::TensorImpl*, TensorMeta> metas_;
};

}  // namespace tessera
