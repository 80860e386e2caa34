#include "zero/comm/ranks.h"

#include <ATen/ops/empty.h>

namespace tessera::zero {
namespace {

at::Tensor on_host(const at::Tensor& tensor) { return tensor.detach().cpu().contiguous(); }

/// Reduces along the first dimension, in double where the values have fractions.
at::Tensor reduce_rows(const at::Tensor& rows, ReduceOp op) {
  if (op == ReduceOp::min) return rows.amin(0);
  if (op == ReduceOp::max) return rows.amax(0);
  const at::Tensor sum = (rows.is_floating_point() ? rows.to(at::kDouble) : rows).sum(0);
  return op == ReduceOp::mean ? sum / rows.size(0) : sum;
}

}  // namespace

Ranks::Ranks(const Rendezvous& rendezvous, std::optional<int> local_rank)
    : mesh_(rendezvous),
      sequencer_(
          mesh_,
          [this] {
            for (const auto& channel : channels_) channel->finish();
          },
          [this] { hand_over(); }),
      local_rank_(local_rank.value_or(mesh_.neighbours().place)) {}

Channel& Ranks::channel(at::Device device) {
  for (const auto& channel : channels_) {
    if (channel->device() == device) return *channel;
  }
  const int tag = static_cast<int>(channels_.size()) + 1;
  Channel& made = *channels_.emplace_back(std::make_unique<Channel>(mesh_, device, tag));
  if (device.is_cuda()) exit_hook_.emplace([this] { leave_gpus(); });
  return made;
}

// Between calls, the others have issued their side of every exchange, and need this rank's: the
// GPUs finish them whatever those ranks do next. Inside a call that is not so.
void Ranks::leave_gpus() noexcept {
  if (sequencer_.in_call()) mesh_.sever(c10::str("rank ", rank(), " is exiting"));
  for (const auto& channel : channels_) {
    if (channel->device().is_cuda()) channel->close();
  }
}

void Ranks::hand_over() {
  for (const auto& channel : channels_) channel->hand_over();
}

void Ranks::exchange(at::Device device, PerRank sends, PerRank receives) {
  if (size() == 1) return;
  hand_over();
  if (device.is_cpu()) return mesh_.exchange(0, sends, receives);
  Channel& lane = channel(device);
  lane.run([&] { lane.exchange(sends, receives); }).join(device);
}

void Ranks::broadcast(const at::Tensor& tensor, int root) {
  std::vector<at::Tensor> sends(size());
  std::vector<at::Tensor> receives(size());
  if (rank() == root) {
    sends.assign(size(), on_host(tensor));
  } else {
    receives[root] = at::empty(tensor.sizes(), tensor.scalar_type());
  }
  exchange(at::kCPU, sends, receives);
  if (rank() != root) tensor.detach().copy_(receives[root]);
}

at::Tensor Ranks::all_gather(const at::Tensor& tensor) {
  at::DimVector shape(tensor.sizes());
  shape.insert(shape.begin(), size());
  const at::Tensor all = at::empty(shape, tensor.scalar_type());
  const std::vector<at::Tensor> rows = all.unbind();
  rows[rank()].copy_(tensor.detach());
  exchange(at::kCPU, std::vector(size(), rows[rank()]), rows);
  return all.to(tensor.device());
}

void Ranks::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  const at::Tensor values = on_host(tensor);
  const std::vector<at::Tensor> parts = values.view(-1).tensor_split(size());
  const at::Tensor& mine = parts[rank()];
  const at::Tensor rows = at::empty({size(), mine.numel()}, mine.options());
  rows[rank()].copy_(mine);
  exchange(at::kCPU, parts, rows.unbind());
  mine.copy_(reduce_rows(rows, op));
  exchange(at::kCPU, std::vector(size(), mine), parts);
  tensor.detach().copy_(values);
}

}  // namespace tessera::zero
