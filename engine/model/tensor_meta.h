#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <vector>

#include "zero/comm/collective_order.h"

namespace tessera {

/// A buffer's shape and dtype, which may differ between ranks and change in a run.
struct TensorMeta {
  static TensorMeta of(const at::Tensor& tensor) {
    return {tensor.sizes().vec(), tensor.scalar_type()};
  }
  static auto fields(auto& self) { return std::tie(self.sizes, self.dtype); }
  bool operator==(const TensorMeta&) const = default;

  std::vector<int64_t> sizes;
  at::ScalarType dtype = at::kFloat;
};

/// Makes `buffer` one that a tensor with that shape and dtype can be copied into. Its values may be
/// lost.
inline void reallocate(const at::Tensor& buffer, const TensorMeta& meta) {
  if (TensorMeta::of(buffer) == meta && buffer.is_non_overlapping_and_dense()) return;
  buffer.set_data(at::empty(meta.sizes, buffer.options().dtype(meta.dtype)));
}

/// Inside a collective call. Rank 0's.
inline std::vector<TensorMeta> metas_of_rank_0(zero::CollectiveOrder& order,
                                               const std::vector<TensorMeta>& metas) {
  return order.all_gather("the shapes of the buffers", metas)[0];
}

}  // namespace tessera
