#include "engine/model/max_norm.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace tessera {
namespace {

/// Collective. The rows that any rank names.
at::Tensor rows_of_all_ranks(const SharedMaxNorm::Table& table, int64_t rows,
                             const at::Tensor& indices) {
  zero::CollectiveOrder& order = table.ranks->order();
  const at::Tensor named = at::zeros({rows}, at::kByte);
  const auto mark = [&] { named.index_fill_(0, indices.flatten().to(at::kCPU, at::kLong), 1); };
  order.call({.name = "the max_norm of \"" + *table.name + "\"",
              .check = mark,
              .end = zero::Call::End::unconfirmed},
             [&] {
               order.run_agreed("its rows", [&] { table.ranks->all_reduce(named, ReduceOp::max); });
             });
  return named.nonzero().flatten().to(indices.device());
}

at::Tensor& renorm_embedding(c10::DispatchKeySet keys, at::Tensor& weight,
                             const at::Tensor& indices, double max_norm, double norm_type) {
  const auto table = TensorRegistry<SharedMaxNorm::Table>::find(weight);
  return at::_ops::embedding_renorm_::redispatch(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
      weight, table ? rows_of_all_ranks(*table, weight.size(0), indices) : indices, max_norm,
      norm_type);
}

void stand_before_renorm() {
  // Every call passes this key, on any device and thread, and LibTorch leaves it free here. The
  // library is never destroyed: the dispatcher may go first at exit.
  [[maybe_unused]] static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect,
                                    __FILE__, __LINE__);
    made->impl("embedding_renorm_", TORCH_FN(renorm_embedding));
    return made;
  }();
}

}  // namespace

SharedMaxNorm::SharedMaxNorm(const Model& model, zero::Ranks& ranks) {
  if (ranks.size() == 1) return;
  stand_before_renorm();
  for (const ModelTensor& each : model.parameters()) {
    if (each.tensor.dim() == 2) tables_.add(each.tensor, {&each.name(), &ranks});
  }
}

}  // namespace tessera
