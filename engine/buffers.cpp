#include "engine/buffers.h"

#include <ATen/ATen.h>

namespace tessera {

void place_buffers(const Inventory& inventory, const FirstValues& values, zero::Ranks& ranks,
                   at::Device device, std::optional<at::ScalarType> dtype) {
  std::vector<Form> forms;
  forms.reserve(inventory.buffers().size());
  for (const ModelTensor& buffer : inventory.buffers()) forms.push_back(values.form_of(buffer));
  forms = forms_of_rank_0(ranks.sequencer(), std::move(forms));
  std::vector<at::Tensor> placed;
  for (size_t i = 0; i < forms.size(); ++i) {
    const ModelTensor& buffer = inventory.buffers()[i];
    const at::Tensor& tensor = buffer.tensor;
    if (Form::of(tensor) != forms[i]) reform(tensor, forms[i]);
    at::ScalarType target = tensor.scalar_type();
    if (tensor.is_floating_point()) {
      target = buffer.with_statistics ? at::kFloat : dtype.value_or(target);
    }
    // A buffer that is expanded from fewer elements cannot be written in place.
    const bool writable = tensor.is_sparse() || tensor.is_non_overlapping_and_dense();
    const at::Tensor moved = tensor.variable_data().to(device, target, false, /*copy=*/!writable);
    const at::Tensor first = values.of(buffer);
    if (!first.is_same(tensor)) moved.copy_(first);
    tensor.set_data(moved);
    if (moved.layout() == at::kStrided) placed.push_back(moved);
  }
  if (ranks.size() == 1) return;
  ranks.sequencer().lockstep("the first buffers", [&] {
    for (const at::Tensor& buffer : placed) ranks.broadcast(buffer, 0);
  });
}

void average_statistics(const Inventory& inventory, zero::Ranks& ranks, bool count) {
  if (ranks.size() == 1) return;
  std::vector<at::Tensor> statistics;
  std::vector<int64_t> sizes;
  for (const ModelTensor& buffer : inventory.buffers()) {
    if (!buffer.with_statistics) continue;
    sizes.push_back(statistics.emplace_back(buffer.tensor.variable_data().view(-1)).numel());
  }
  if (statistics.empty()) return;
  const at::Tensor own = at::cat(statistics).to(at::kCPU, at::kDouble);
  // The last element counts the ranks.
  at::Tensor sums = at::cat({own, at::ones({1}, at::kDouble)});
  if (!count || !own.isfinite().all().item<bool>()) sums.zero_();
  ranks.sequencer().lockstep("the running statistics",
                             [&] { ranks.all_reduce(sums, ReduceOp::sum); });
  const auto counted = sums[-1].item<double>();
  if (counted == 0) return;
  const std::vector<at::Tensor> means = (sums.slice(0, 0, -1) / counted)
                                            .to(statistics[0].device(), at::kFloat)
                                            .split_with_sizes(sizes);
  for (size_t i = 0; i < statistics.size(); ++i) statistics[i].copy_(means[i]);
}

}  // namespace tessera
