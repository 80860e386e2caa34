#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "offload/stream.h"
#include "zero/comm/backends/host_transport.h"
#include "zero/comm/group.h"

namespace tessera::zero {

/// Work that is cut at its collectives. Each call does what follows the last one, may end with the
/// next, and returns whether there is more to do after that.
using Rounds = std::function<bool(Group&)>;

/// The one stream on which a process runs a device's collectives, beside its computation.
class CommStream {
 public:
  /// Collective. `tag` is its own on the transport.
  CommStream(HostTransport& transport, at::Device device, int tag);

  at::Device device() const { return device_; }
  /// Whether its group is a library's, and not built from the transport's exchanges.
  bool has_library() const { return has_library_; }
  /// Whether its collectives are kernels, which all ranks must launch in one order.
  bool launches_kernels() const { return has_library_ && device_.is_cuda(); }

  /// For `CollectiveOrder::run_collectives`, before any work asks its group for such a part.
  void connect(const Partition& partition);

  /// Queues `work` after what the caller has issued for the device. Work that throws leaves the
  /// ranks out of step, so it aborts the transport.
  offload::Event run(std::function<void(Group&)> work, std::vector<offload::Event> after = {});
  /// The same for work that may go on after the collective call, which therefore does not `finish`
  /// it. See Note [Collectives in the background].
  offload::Event run_in_background(std::function<void(Group&)> work,
                                   std::vector<offload::Event> after);
  /// Blocks until that is done, and throws if some failed.
  void finish_background() { std::exchange(background_, {}).wait(); }

  /// Whether it takes staged work. See Note [Staged work].
  bool stages() const {
    return device_.is_cpu() && !has_library_ &&
           (transport_.size() == 1 || transport_.shares_memory(tag_));
  }
  /// Like `run`, for work that waits for nothing but its collectives. Those are `all_gather` and
  /// `send_receive`, and they end only after their round has returned.
  offload::Event run_staged(Rounds rounds);
  void poll() { stream_.poll(); }
  void hand_over() { stream_.hand_over(); }

  /// Orders what the caller issues next after all work so far, and throws if some failed.
  void finish() { stream_.finish(device_); }
  /// For a process that exits: waits until the device has run all work, and ends NCCL.
  void close() noexcept;

 private:
  template <class Work>
  auto guarded(const Work& work);
  std::function<void()> job(std::function<void(Group&)> work, std::vector<offload::Event> after);

  HostTransport& transport_;
  int tag_;
  at::Device device_;
  std::unique_ptr<Group> group_;
  bool has_library_;
  offload::Event background_;
  offload::Stream stream_;
};

}  // namespace tessera::zero
