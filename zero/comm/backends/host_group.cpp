#include "zero/comm/backends/host_group.h"

#include <ATen/ops/empty.h>

#include <vector>

namespace tessera::zero {
namespace {

void exchange_through_host(HostTransport& transport, int tag, PerRank sends, PerRank receives) {
  std::vector<at::Tensor> out(transport.size());
  std::vector<at::Tensor> in(transport.size());
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == transport.rank()) continue;
    if (sends[peer].defined()) out[peer] = sends[peer].cpu();
    const at::Tensor& target = receives[peer];
    if (!target.defined()) continue;
    in[peer] = target.is_cpu() ? target : at::empty(target.sizes(), target.dtype());
  }
  transport.exchange(tag, out, in);
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (in[peer].defined() && !receives[peer].is_cpu()) receives[peer].copy_(in[peer]);
  }
}

/// They may differ by one element, which `all_reduce` needs.
std::vector<at::Tensor> shards_of(const at::Tensor& tensor, int ranks) {
  return tensor.view(-1).tensor_split(ranks);
}

at::Tensor reduce_rows(const at::Tensor& rows, ReduceOp op) {
  if (op == ReduceOp::min) return rows.amin(0);
  if (op == ReduceOp::max) return rows.amax(0);
  const at::Tensor sum = (rows.is_floating_point() ? rows.to(at::kDouble) : rows).sum(0);
  return op == ReduceOp::mean ? sum / rows.size(0) : sum;
}

}  // namespace

HostGroup::HostGroup(HostTransport& transport, int tag)
    : HostGroup(transport.rank(), transport.size(),
                [&transport, tag](PerRank sends, PerRank receives) {
                  exchange_through_host(transport, tag, sends, receives);
                }) {}

void HostGroup::all_gather(const at::Tensor& tensor) {
  const std::vector<at::Tensor> shards = shards_of(tensor, size());
  exchange_(std::vector(size(), shards[rank()]), shards);
}

void HostGroup::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  reduce_own_shard(tensor, op);
  all_gather(tensor);
}

void HostGroup::broadcast(const at::Tensor& tensor, int root) {
  std::vector<at::Tensor> receives(size());
  receives[root] = tensor;
  exchange_(std::vector(size(), rank() == root ? tensor : at::Tensor()), receives);
}

void HostGroup::all_to_all(const at::Tensor& input, const at::Tensor& output) {
  const std::vector<at::Tensor> sends = shards_of(input, size());
  const std::vector<at::Tensor> receives = shards_of(output, size());
  receives[rank()].copy_(sends[rank()]);
  exchange_(sends, receives);
}

void HostGroup::reduce_own_shard(const at::Tensor& tensor, ReduceOp op) {
  const std::vector<at::Tensor> shards = shards_of(tensor, size());
  const at::Tensor& own = shards[rank()];
  const at::Tensor rows = at::empty({size(), own.numel()}, own.options());
  rows[rank()].copy_(own);
  exchange_(shards, rows.unbind());
  own.copy_(reduce_rows(rows, op));
}

}  // namespace tessera::zero
