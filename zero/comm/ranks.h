#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tessera/world.h"
#include "zero/comm/backends/host_group.h"
#include "zero/comm/backends/host_transport.h"
#include "zero/comm/collective_order.h"
#include "zero/comm/comm_stream.h"
#include "zero/comm/process_end.h"

namespace tessera::zero {

/// What stands behind a `World`, and what all its engines share: the connections between the
/// ranks, a stream of collectives for each device, and the order of those collectives.
class Ranks {
 public:
  /// Collective. Without `local_rank`, ranks are numbered per machine.
  Ranks(const Rendezvous& rendezvous, std::optional<int> local_rank);

  int rank() const { return transport_.rank(); }
  int size() const { return transport_.size(); }
  int local_rank() const { return local_rank_; }
  int local_size() const { return transport_.machines().size(); }
  int sharers_of_cores() const { return transport_.neighbours().sharers_of_cores; }
  HostTransport& transport() { return transport_; }
  CollectiveOrder& order() { return order_; }

  /// Collective the first time for each device.
  CommStream& stream(at::Device device);
  /// Ranks number their streams alike. Nothing if the device has none yet.
  std::optional<size_t> stream_number(at::Device device) const;

  /// Numbers the engines of this world alike on every rank, if called inside a collective call.
  int64_t next_engine_number() { return engines_++; }

  /// Likewise, a tag of the transport for another thread. It is far past those of streams and
  /// saves.
  int next_tag() { return next_tag_++; }

  /// What this rank's loss weighs in the `Engine::backward` under way, and otherwise 1.
  double loss_weight = 1;
  /// This rank's micro-batch only keeps it in step, and is no part of the global batch.
  bool runs_filler = false;

  /// For `CollectiveOrder::run_collectives`. Runs `work` on the group of `device`, in the order of
  /// the current stream. Ranks must name devices with the same `stream_number`.
  void run(at::Device device, const std::function<void(Group&)>& work);
  /// The same for a tensor of any layout, on its own device.
  void broadcast(const at::Tensor& tensor, int root);
  void all_reduce(const at::Tensor& tensor, ReduceOp op);
  void send_receive(at::Device device, PerRank sends, PerRank receives);

 private:
  void hand_over();
  void leave_gpus() noexcept;

  HostTransport transport_;
  HostGroup callers_group_{transport_, /*tag=*/0};
  std::vector<std::unique_ptr<CommStream>> streams_;
  CollectiveOrder order_;
  int local_rank_;
  int64_t engines_ = 0;
  int next_tag_ = 1 << 24;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace tessera::zero
