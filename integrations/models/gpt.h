#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <optional>

#include "integrations/models/gpt_spec.h"
#include "tessera/recompute.h"

namespace tessera::models {

/// GPT-2 without dropout, under Hugging Face's parameter names and shapes, such as
/// "transformer.h.0.attn.c_attn.weight". The head is tied to the token embedding. Weights start
/// from N(0, 0.02), biases from 0 and the norms' gains from 1.
class Gpt : public torch::nn::Module {
 public:
  /// With `recompute`, every block runs under `tessera::checkpoint`.
  explicit Gpt(const GptSpec& spec, std::optional<CheckpointOptions> recompute = {});

  /// Logits [batch, time, vocab] of int64 `tokens` [batch, time].
  at::Tensor forward(const at::Tensor& tokens);

  /// The mean cross-entropy, in fp32. `targets` holds the token that follows each of `tokens`.
  at::Tensor loss(const at::Tensor& tokens, const at::Tensor& targets);

 private:
  struct Transformer;

  std::shared_ptr<Transformer> transformer_;
};

}  // namespace tessera::models
