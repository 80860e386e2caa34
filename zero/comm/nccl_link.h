#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "offload/queue.h"
#include "zero/comm/mesh.h"

namespace tessera::zero {

class NcclCommunicator;

/// NCCL between the ranks of a mesh, for the memory of one GPU each.
///
/// NCCL's kernels would wait for a lost rank for ever, and with them whoever waits for the GPU. So
/// a thread severs the mesh if NCCL fails or an exchange outlasts the time-out, and severing the
/// mesh ends the exchanges under way. What they receive is then undefined.
class NcclLink {
 public:
  /// Collective, and blocks until all ranks are connected; `tag` is the channel's own on the mesh.
  /// Returns null on every rank if one of them has no NCCL.
  static std::unique_ptr<NcclLink> connect(Mesh& mesh, at::Device device, int tag);

  NcclLink(Mesh& mesh, at::Device device, const std::string& id);
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  ~NcclLink() { close(); }

  /// On the current stream. It involves only the ranks that it names, and the host does not wait.
  void exchange(PerRank sends, PerRank receives);

  /// For when the GPU has run all exchanges. Ends NCCL and the thread, and waits for no other rank.
  void close() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  /// Forgets the exchanges that have ended. Returns how long the oldest other one has been waiting.
  std::optional<Clock::duration> delay();
  /// Returns why the ranks cannot go on, or nothing once the link is closed.
  std::optional<std::string> wait_for_trouble();
  void watch() noexcept;

  Mesh& mesh_;
  at::Device device_;
  std::shared_ptr<NcclCommunicator> communicator_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<offload::Fence> under_way_;
  Clock::time_point progress_;  ///< When an exchange last ended, or began with none before it.
  bool closing_ = false;
  std::thread watcher_;
};

}  // namespace tessera::zero
