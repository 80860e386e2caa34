#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "offload/queue.h"
#include "zero/comm/mesh.h"

namespace tessera::zero {

class NcclLink;

struct Exchange {
  std::vector<at::Tensor> sends;
  std::vector<at::Tensor> receives;
};

/// Work that is cut at its exchanges. Each call does what follows the last one and returns the
/// next, or nothing at the end.
using Rounds = std::function<std::optional<Exchange>()>;

/// The one queue on which a process moves a device's tensors between ranks. Every rank must give
/// it the same exchanges in the same order, which is the `Sequencer`'s job.
class Channel {
 public:
  /// Collective.
  Channel(Mesh& mesh, at::Device device, int tag);
  ~Channel();

  at::Device device() const { return device_; }

  /// Queues `work` after what the caller has issued for the device. Work that throws leaves the
  /// ranks out of step, so it severs the mesh.
  offload::Fence run(std::function<void()> work, std::vector<offload::Fence> after = {});

  /// Only for work that runs on this channel. The tensors are contiguous and on its device, and
  /// travel in the current stream's order.
  void exchange(PerRank sends, PerRank receives) const;

  /// Whether it takes staged work. See Note [Staged work].
  bool stages() const {
    return device_.is_cpu() && (mesh_.size() == 1 || mesh_.shares_memory(tag_));
  }
  /// Like `run`, for work that waits for nothing but its exchanges.
  offload::Fence run_staged(Rounds rounds);
  void poll() { queue_.poll(); }
  void hand_over() { queue_.hand_over(); }

  /// Orders what the caller issues next after all work so far, and throws if some failed.
  void finish() { queue_.finish(device_); }
  /// For a process that exits: waits until the device has run all work, and ends NCCL.
  void close() noexcept;

 private:
  template <class Work>
  auto guarded(const Work& work);

  Mesh& mesh_;
  int tag_;
  at::Device device_;
  std::unique_ptr<NcclLink> nccl_;
  offload::Queue queue_;
};

}  // namespace tessera::zero
