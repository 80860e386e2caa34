#include "zero/comm/ranks.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <sched.h>

#include <algorithm>
#include <cstring>

#include "zero/comm/message.h"
#include "zero/comm/sockets.h"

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

int count_sharers_of_cores(Mesh& mesh, const std::vector<std::string>& hosts) {
  cpu_set_t own;
  if (sched_getaffinity(0, sizeof(own), &own) != 0) std::memset(&own, 0xff, sizeof(own));
  const std::vector<std::string> masks = mesh.share(pack(own));
  int sharers = 0;
  for (int peer = 0; peer < mesh.size(); ++peer) {
    cpu_set_t common;
    unpack(masks[peer], common);
    CPU_AND(&common, &common, &own);
    if (hosts[peer] == hosts[mesh.rank()] && CPU_COUNT(&common) > 0) ++sharers;
  }
  return sharers;
}

}  // namespace

Ranks::Ranks(const Rendezvous& rendezvous, std::optional<int> local_rank)
    : mesh_(rendezvous),
      sequencer_(
          mesh_,
          [this] {
            for (const auto& channel : channels_) channel->finish();
          },
          [this] { hand_over(); }) {
  const std::vector<std::string> hosts = mesh_.share(machine_identity());
  const auto mine = hosts.begin() + rank();
  local_size_ = static_cast<int>(std::ranges::count(hosts, *mine));
  local_rank_ = local_rank.value_or(static_cast<int>(std::count(hosts.begin(), mine, *mine)));
  sharers_of_cores_ = count_sharers_of_cores(mesh_, hosts);
}

Channel& Ranks::channel(at::Device device) {
  for (const auto& channel : channels_) {
    if (channel->device() == device) return *channel;
  }
  const int tag = static_cast<int>(channels_.size()) + 1;
  return *channels_.emplace_back(std::make_unique<Channel>(mesh_, device, tag));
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
