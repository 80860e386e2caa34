#include <ATen/ATen.h>

#include <map>

#include "engine/model/initial_weights.h"
#include "engine/model/model.h"

namespace tessera {

void Model::place_buffers(const InitialWeights& values, zero::Ranks& ranks, at::Device device,
                          std::optional<at::ScalarType> dtype) {
  std::vector<TensorMeta> metas;
  metas.reserve(buffers_.size());
  for (const ModelTensor& buffer : buffers_) metas.push_back(values.meta_of(buffer));
  metas = metas_of_rank_0(ranks.order(), metas);
  const bool keeps_fp64 = first_fp64_parameter() != nullptr;
  std::vector<at::Tensor> placed;
  for (size_t i = 0; i < metas.size(); ++i) {
    ModelTensor& buffer = buffers_[i];
    const at::Tensor& tensor = buffer.tensor;
    if (TensorMeta::of(tensor) != metas[i]) reallocate(tensor, metas[i]);
    at::ScalarType target = tensor.scalar_type();
    if (tensor.is_floating_point() && !(keeps_fp64 && target == at::kDouble)) {
      target = buffer.with_statistics ? at::kFloat : dtype.value_or(target);
    }
    // A buffer that is expanded from fewer elements cannot be written in place.
    const bool writable = tensor.is_sparse() || tensor.is_non_overlapping_and_dense();
    const at::Tensor moved = tensor.variable_data().to(device, target, false, /*copy=*/!writable);
    const at::Tensor first = values.of(buffer);
    if (!first.is_same(tensor)) moved.copy_(first);
    tensor.set_data(moved);
    buffer.first_options = tensor.options();
    if (moved.layout() == at::kStrided) placed.push_back(moved);
  }
  casts_buffers_ = dtype.has_value();
  ranks.order().run_collectives("the first buffers", [&] {
    for (const at::Tensor& buffer : placed) ranks.broadcast(buffer, 0);
  });
  statistics_.follow(tree());
}

void Model::adopt_moved_buffers() {
  for (const ModelTensor& each : buffers_) {
    const at::Tensor& buffer = each.tensor;
    // The model chooses a buffer's dtype, except for those that the engine casts.
    const bool cast = (each.with_statistics || casts_buffers_) && buffer.is_floating_point() &&
                      at::isFloatingType(each.first_options.dtype().toScalarType());
    const at::TensorOptions options =
        cast ? each.first_options : each.first_options.dtype(buffer.dtype());
    if (buffer.device() == options.device() && buffer.dtype() == options.dtype()) continue;
    buffer.set_data(buffer.to(options));
  }
}

std::vector<LiveBuffer> Model::live_buffers() const {
  std::map<std::string, at::Tensor> present;
  const auto collect = [&](const torch::nn::Module& module, const std::string& prefix) {
    for (const auto& item : module.named_buffers()) present[prefix + item.key()] = item.value();
  };
  collect(*root_, "");
  for (const NamedModule& each : others_) collect(*each.module, each.name + ".");

  std::vector<LiveBuffer> buffers;
  for (ModelTensor entry : buffers_) {
    if (const auto now = present.find(entry.name()); now != present.end())
      entry.tensor = now->second;
    for (const std::string& name : entry.names) present.erase(name);
    const checkpoints::Changes changes{
        .resized = entry.tensor.sizes() != at::IntArrayRef(entry.first_sizes),
        .retyped = entry.tensor.dtype() != entry.first_options.dtype()};
    buffers.push_back({std::move(entry), changes});
  }
  for (const auto& [name, tensor] : present) {
    if (is_buffer(tensor) || find(tensor)) continue;
    buffers.push_back({.entry = {.tensor = tensor, .names = {name}},
                       .changes = {.resized = true, .retyped = true},
                       .late = true});
  }
  return buffers;
}

std::vector<LiveBuffer> Model::state_dict_buffers() const {
  std::vector<LiveBuffer> buffers = live_buffers();
  std::erase_if(buffers,
                [](const LiveBuffer& each) { return each.late || !each.entry.persistent; });
  return buffers;
}

}  // namespace tessera
