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

}  // namespace tessera
