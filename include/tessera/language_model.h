#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>

#include "tessera/export.h"

namespace tessera {

/// A target that the loss leaves out.
inline constexpr int64_t kIgnoredTarget = -100;

/// A causal language model, under Hugging Face's parameter names and shapes.
class TESSERA_API LanguageModel : public torch::nn::Module {
 public:
  /// Logits [batch, time, vocab] of int64 `tokens` [batch, time].
  virtual at::Tensor forward(const at::Tensor& tokens) = 0;

  /// The mean cross-entropy, in fp32. `targets` holds the token that follows each of `tokens`, or
  /// `kIgnoredTarget`.
  at::Tensor loss(const at::Tensor& tokens, const at::Tensor& targets);

  virtual int64_t vocab() const = 0;
  /// The longest sequence that it takes.
  virtual int64_t positions() const = 0;
};

}  // namespace tessera
