#pragma once

#include <functional>
#include <utility>

#include "zero/comm/backends/host_transport.h"
#include "zero/comm/group.h"

namespace tessera::zero {

/// Builds the collectives from exchanges between all pairs of ranks. It sums in fp64, in the order
/// of the ranks. `all_gather`, `broadcast` and `send_receive` do nothing after their one exchange.
class HostGroup final : public Group {
 public:
  using Exchange = std::function<void(PerRank sends, PerRank receives)>;

  HostGroup(int rank, int size, Exchange exchange)
      : Group(rank, size), exchange_(std::move(exchange)) {}
  /// Its calls block, and the tensors of an accelerator pass through host memory.
  HostGroup(HostTransport& transport, int tag);

  void all_gather(const at::Tensor& tensor) override;
  void reduce_scatter(const at::Tensor& tensor) override {
    reduce_own_shard(tensor, ReduceOp::sum);
  }
  void all_reduce(const at::Tensor& tensor, ReduceOp op) override;
  void broadcast(const at::Tensor& tensor, int root) override;
  void all_to_all(const at::Tensor& input, const at::Tensor& output) override;
  void send_receive(PerRank sends, PerRank receives) override { exchange_(sends, receives); }

 private:
  void reduce_own_shard(const at::Tensor& tensor, ReduceOp op);

  Exchange exchange_;
};

}  // namespace tessera::zero
