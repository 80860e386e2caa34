#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "integrations/models/decoder.h"
#include "tessera/recompute.h"

namespace tessera::models {

class Projection;

/// Llama, Mistral and Qwen2, under Hugging Face's parameter names and shapes, such as
/// "model.layers.0.self_attn.q_proj.weight". With `recompute`, every block runs under
/// `tessera::checkpoint`.
class Llama : public Decoder {
 public:
  /// `model_config` must hold a `LlamaSpec`.
  Llama(const ModelConfig& model_config, std::optional<CheckpointOptions> recompute);

  at::Tensor forward(const at::Tensor& tokens) override;

 private:
  struct Transformer;

  std::shared_ptr<Transformer> transformer_;
  std::shared_ptr<Projection> head_;  ///< Null if it is tied.
};

}  // namespace tessera::models
