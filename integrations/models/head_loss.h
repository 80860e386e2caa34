#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace tessera::models {

/// Of `logits` [tokens, vocab], in full precision and over the `targets` that are not ignored.
at::Tensor mean_cross_entropy(const at::Tensor& logits, const at::Tensor& targets);

/// The mean cross-entropy of the logits `hidden` [tokens, width] times `weight` [vocab, width],
/// over the `targets` that are not ignored. It holds the logits of one chunk of tokens at a time:
/// about `chunk_logits` of them, or those of a sixteenth of the tokens if that is more.
at::Tensor head_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                     int64_t chunk_logits = int64_t{1} << 26);

}  // namespace tessera::models
