#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::models {

/// The mean cross-entropy of the logits `hidden` [tokens, width] times `weight` [vocab, width],
/// over the `targets` that are not ignored. It holds the logits of one chunk of tokens at a time:
/// about 2^26 of them, or those of a sixteenth of the tokens if that is more.
at::Tensor head_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets);

}  // namespace tessera::models
