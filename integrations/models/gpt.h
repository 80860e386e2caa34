#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "integrations/models/decoder.h"
#include "integrations/models/gpt_spec.h"
#include "tessera/recompute.h"

namespace tessera::models {

/// GPT-2, under Hugging Face's parameter names and shapes, such as
/// "transformer.h.0.attn.c_attn.weight". With `recompute`, every block runs under
/// `tessera::checkpoint`.
class Gpt : public Decoder {
 public:
  /// Without dropout, and with the head tied to the token embedding. Weights start from
  /// N(0, 0.02), biases from 0 and the norms' gains from 1.
  explicit Gpt(const GptSpec& spec, std::optional<CheckpointOptions> recompute = {});
  /// `model_config` must hold a `Gpt2Spec`.
  Gpt(const ModelConfig& model_config, std::optional<CheckpointOptions> recompute);

 private:
  struct Transformer;

  at::Tensor hidden(const at::Tensor& tokens, const Records& records) override;
  const at::Tensor& token_embedding() const override;

  std::shared_ptr<Transformer> transformer_;
};

}  // namespace tessera::models
