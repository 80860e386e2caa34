#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// Note [Packed attention]
// A mask between the records of a sequence would rule out FlashAttention, and cost the square of
// the whole length. Instead, attention sees each record as a row of its own, in a few batches of
// records of similar length. Causal attention never looks at the padding that ends such a row.
namespace tessera::models {

/// Where the records of a batch lie. Copies are cheap.
class Records {
 public:
  /// Causal attention on [rows, heads, time, head_size].
  using Attention =
      std::function<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&)>;

  /// `positions` are as in `TokenBatch`. Throws `UsageError` if they are not.
  Records(const at::Tensor& tokens, const at::Tensor& positions);

  /// [batch or 1, time], on the tokens' device.
  const at::Tensor& positions() const { return positions_; }
  int64_t longest() const { return longest_; }

  /// Takes and returns [batch, time, heads, head_size]. See Note [Packed attention].
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                    const Attention& attention) const;

 private:
  at::Tensor positions_;
  int64_t longest_;
  // Unless each sequence is one record:
  std::vector<int64_t> lengths_;  ///< Of each group's rows.
  std::vector<int64_t> sizes_;    ///< Each group's places, padding included.
  at::Tensor token_of_place_;
  at::Tensor place_of_token_;
};

}  // namespace tessera::models
