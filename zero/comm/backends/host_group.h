#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "zero/comm/backends/host_transport.h"
#include "zero/comm/group.h"

// Note [Relays]
// Between machines, a shard does not go to each rank. It goes to one rank of each other machine,
// its *relay* there, which hands it to the rest. A reduction takes the same ways backwards, so each
// byte crosses the network once for each machine, as it does in a ring.
namespace tessera::zero {

/// Builds the collectives from exchanges between ranks. `send_receive` does nothing after its one
/// exchange, and within one machine neither does `all_gather`.
class HostGroup final : public Group {
 public:
  using Exchange = std::function<void(PerRank sends, PerRank receives)>;

  /// `machines` must outlive it.
  HostGroup(const Partition& machines, Exchange exchange)
      : Group(machines.rank(), machines.ranks()),
        machines_(machines),
        exchange_(std::move(exchange)) {}
  /// Its calls block, and the tensors of an accelerator pass through host memory. Under tag 0,
  /// small tensors travel as control messages do, and need no further connections.
  HostGroup(HostTransport& transport, int tag);

  Group& part(const Partition& partition) override;
  void all_gather(const at::Tensor& tensor) override;
  void reduce_scatter(const at::Tensor& tensor) override;
  void all_reduce(const at::Tensor& tensor, ReduceOp op) override;
  void broadcast(const at::Tensor& tensor, int root) override;
  void all_to_all(const at::Tensor& input, const at::Tensor& output) override;
  void send_receive(PerRank sends, PerRank receives) override { exchange_(sends, receives); }

 private:
  struct Part {
    Partition machines;
    std::unique_ptr<HostGroup> group;
  };

  /// By the place of a rank of this machine, the ranks whose shards it relays, its own among them.
  std::vector<std::vector<int>> relayed() const;
  /// Those of other machines that relay this rank's shard.
  std::vector<int> own_relays() const;
  /// Every rank's `values`, as the rows of a host tensor, or nothing unless they are small.
  at::Tensor share_if_small(const at::Tensor& values) const;
  /// Leaves `op` over the ranks in this rank's shard. A mean counts as a sum.
  void reduce_shards(const at::Tensor& tensor, ReduceOp op);

  const Partition& machines_;
  Exchange exchange_;
  Share share_;
  std::map<std::vector<int>, Part> parts_;
};

}  // namespace tessera::zero
