#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "integrations/models/decoder.h"
#include "tessera/recompute.h"

namespace tessera::models {

/// Llama, Mistral, Qwen2 and Qwen3, under Hugging Face's parameter names and shapes, such as
/// "model.layers.0.self_attn.q_proj.weight". With `recompute`, every block runs under
/// `tessera::checkpoint`.
class Llama : public Decoder {
 public:
  /// `model_config` must hold a `LlamaSpec`.
  Llama(const ModelConfig& model_config, std::optional<CheckpointOptions> recompute);

 private:
  struct Transformer;

  at::Tensor hidden(const at::Tensor& tokens, const Records& records) override;
  const at::Tensor& token_embedding() const override;

  std::shared_ptr<Transformer> transformer_;
};

}  // namespace tessera::models
