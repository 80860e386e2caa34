#pragma once

#include <functional>
#include <vector>

#include "offload/queue.h"
#include "zero/comm/mesh.h"

namespace tessera::zero {

/// Exchanges contiguous tensors of one device with the other ranks, in the current stream's order.
using Transport = std::function<void(PerRank sends, PerRank receives)>;

/// The one queue on which a process moves a device's tensors between ranks. Every rank must give
/// it the same exchanges in the same order, which is the `Sequencer`'s job.
class Channel {
 public:
  /// Collective.
  Channel(Mesh& mesh, at::Device device, int tag);

  at::Device device() const { return device_; }

  /// Queues `work` after what the caller has issued for the device. Work that throws leaves the
  /// ranks out of step, so it severs the mesh.
  offload::Fence run(std::function<void()> work, std::vector<offload::Fence> after = {});

  /// Only for work that runs on this channel.
  void exchange(PerRank sends, PerRank receives) const { transport_(sends, receives); }

  /// Orders what the caller issues next after all work so far, and throws if some failed.
  void finish() { queue_.finish(device_); }

 private:
  Mesh& mesh_;
  at::Device device_;
  Transport transport_;
  offload::Queue queue_;
};

}  // namespace tessera::zero
