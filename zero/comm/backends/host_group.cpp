#include "zero/comm/backends/host_group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <bit>
#include <vector>

namespace tessera::zero {
namespace {

constexpr size_t kSmallBytes = 1024;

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

void reduce_into(const at::Tensor& own, const at::Tensor& other, ReduceOp op) {
  at::Tensor result = own;
  if (op == ReduceOp::min) {
    at::minimum_out(result, own, other);
  } else if (op == ReduceOp::max) {
    at::maximum_out(result, own, other);
  } else {
    own.add_(other);
  }
}

}  // namespace

HostGroup::HostGroup(HostTransport& transport, int tag)
    : HostGroup(transport.machines(), [&transport, tag](PerRank sends, PerRank receives) {
        exchange_through_host(transport, tag, sends, receives);
      }) {
  if (tag == 0) share_ = [&transport](const std::string& own) { return transport.share(own); };
}

Group& HostGroup::part(const Partition& partition) {
  if (partition.part_count() == 1) return *this;
  Part& part = parts_[partition.parts()];
  if (part.group) return *part.group;
  part.machines = machines_.within(partition);
  const auto among_all =
      [this, members = std::vector(partition.members().begin(), partition.members().end())](
          PerRank sends, PerRank receives) {
        std::vector<at::Tensor> all_sends(size());
        std::vector<at::Tensor> all_receives(size());
        for (size_t place = 0; place < members.size(); ++place) {
          all_sends[members[place]] = sends[place];
          all_receives[members[place]] = receives[place];
        }
        exchange_(all_sends, all_receives);
      };
  part.group = std::make_unique<HostGroup>(part.machines, among_all);
  return *part.group;
}

std::vector<std::vector<int>> HostGroup::relayed() const {
  std::vector<std::vector<int>> owners(machines_.size());
  for (int owner = 0; owner < size(); ++owner) {
    owners[machines_.place_of(owner) % owners.size()].push_back(owner);
  }
  return owners;
}

std::vector<int> HostGroup::own_relays() const {
  std::vector<int> relays;
  for (int machine = 0; machine < machines_.part_count(); ++machine) {
    const std::span<const int> members = machines_.members_of(machine);
    if (machine != machines_.part()) relays.push_back(members[machines_.place() % members.size()]);
  }
  return relays;
}

at::Tensor HostGroup::share_if_small(const at::Tensor& values) const {
  if (!share_ || values.nbytes() > kSmallBytes) return {};
  const at::Tensor own = values.cpu();
  const std::vector<std::string> all =
      share_({static_cast<const char*>(own.const_data_ptr()), own.nbytes()});
  at::Tensor rows = at::empty({size(), own.numel()}, own.options());
  auto* next = static_cast<char*>(rows.data_ptr());
  for (const std::string& each : all) next += each.copy(next, own.nbytes());
  return rows;
}

void HostGroup::all_gather(const at::Tensor& tensor) {
  const std::vector<at::Tensor> shards = shards_of(tensor, size());
  if (tensor.numel() % size() == 0) {
    if (const at::Tensor rows = share_if_small(shards[rank()]); rows.defined()) {
      // This rank's own shard may be being read.
      for (int other = 0; other < size(); ++other) {
        if (other != rank()) shards[other].copy_(rows[other]);
      }
      return;
    }
  }
  if (machines_.part_count() == 1) return exchange_(std::vector(size(), shards[rank()]), shards);

  const std::vector<std::vector<int>> owners = relayed();
  const std::vector<int>& own = owners[machines_.place()];
  std::vector<at::Tensor> sends(size());
  std::vector<at::Tensor> receives(size());
  for (const int relay : own_relays()) sends[relay] = shards[rank()];
  for (const int owner : own) receives[owner] = shards[owner];
  exchange_(sends, receives);
  // The first rank of a machine relays the most.
  for (size_t turn = 0; machines_.size() > 1 && turn < owners[0].size(); ++turn) {
    sends = receives = std::vector<at::Tensor>(size());
    for (int place = 0; place < machines_.size(); ++place) {
      const int neighbour = machines_.members()[place];
      if (turn < own.size()) sends[neighbour] = shards[own[turn]];
      if (turn < owners[place].size()) receives[neighbour] = shards[owners[place][turn]];
    }
    exchange_(sends, receives);
  }
}

void HostGroup::reduce_shards(const at::Tensor& tensor, ReduceOp op) {
  const std::vector<at::Tensor> shards = shards_of(tensor, size());
  std::vector<at::Tensor> sends(size());
  const auto exchange_and_reduce = [&](const at::Tensor& shard, std::span<const int> senders) {
    std::vector<at::Tensor> receives(size());
    for (const int sender : senders) {
      if (sender != rank() && shard.defined())
        receives[sender] = at::empty(shard.sizes(), shard.options());
    }
    exchange_(std::exchange(sends, std::vector<at::Tensor>(size())), receives);
    for (const at::Tensor& each : receives) {
      if (each.defined()) reduce_into(shard, each, op);
    }
  };
  const std::vector<std::vector<int>> owners = relayed();
  const std::vector<int>& own = owners[machines_.place()];
  for (size_t turn = 0; machines_.size() > 1 && turn < owners[0].size(); ++turn) {
    for (int place = 0; place < machines_.size(); ++place) {
      if (turn < owners[place].size())
        sends[machines_.members()[place]] = shards[owners[place][turn]];
    }
    exchange_and_reduce(turn < own.size() ? shards[own[turn]] : at::Tensor(), machines_.members());
  }
  if (machines_.part_count() == 1) return;
  for (const int owner : own) sends[owner] = shards[owner];
  exchange_and_reduce(shards[rank()], own_relays());
}

void HostGroup::reduce_scatter(const at::Tensor& tensor) { reduce_shards(tensor, ReduceOp::sum); }

void HostGroup::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  if (const at::Tensor rows = share_if_small(tensor); rows.defined()) {
    tensor.view(-1).copy_(reduce_rows(rows, op));
    return;
  }
  const bool is_narrow = tensor.is_floating_point() && tensor.element_size() < 4;
  const at::Tensor wide = is_narrow ? tensor.to(at::kFloat) : tensor;
  reduce_shards(wide, op);
  if (op == ReduceOp::mean) shards_of(wide, size())[rank()].div_(size());
  all_gather(wide);
  if (is_narrow) tensor.copy_(wide);
}

// Down a binomial tree, whose ranks are counted from the root. Its longest hops come first, when
// few ranks make them.
void HostGroup::broadcast(const at::Tensor& tensor, int root) {
  const int own = (rank() - root + size()) % size();
  for (auto hop = static_cast<int>(std::bit_floor<unsigned>(size() - 1)); hop > 0; hop /= 2) {
    std::vector<at::Tensor> sends(size());
    std::vector<at::Tensor> receives(size());
    if (own % (2 * hop) == 0 && own + hop < size()) sends[(rank() + hop) % size()] = tensor;
    if (own % (2 * hop) == hop) receives[(rank() - hop + size()) % size()] = tensor;
    exchange_(sends, receives);
  }
}

void HostGroup::all_to_all(const at::Tensor& input, const at::Tensor& output) {
  const std::vector<at::Tensor> sends = shards_of(input, size());
  const std::vector<at::Tensor> receives = shards_of(output, size());
  receives[rank()].copy_(sends[rank()]);
  exchange_(sends, receives);
}

}  // namespace tessera::zero
