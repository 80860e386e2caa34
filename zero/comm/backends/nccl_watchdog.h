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

#include "offload/stream.h"
#include "zero/comm/backends/host_transport.h"
#include "zero/comm/backends/nccl_communicator.h"

namespace tessera::zero {

/// NCCL's kernels would wait for a lost rank for ever, and with them whoever waits for the GPU. So
/// a thread aborts the transport if NCCL fails or a collective outlasts the time-out, and aborting
/// the transport ends the collectives under way. What they receive is then undefined.
class NcclWatchdog {
 public:
  NcclWatchdog(std::shared_ptr<NcclCommunicator> communicator, HostTransport& transport,
               at::Device device);
  NcclWatchdog(const NcclWatchdog&) = delete;
  NcclWatchdog& operator=(const NcclWatchdog&) = delete;
  ~NcclWatchdog() { close(); }

  /// After each collective that is put on the current stream.
  void note_launch();

  /// For when the GPU has run all collectives. Ends NCCL and the thread, and waits for no other
  /// rank.
  void close() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  /// Forgets the collectives that have ended. Returns how long the oldest other one has been
  /// waiting.
  std::optional<Clock::duration> delay();
  /// Returns why the ranks cannot go on, or nothing once it is closed.
  std::optional<std::string> wait_for_trouble();
  void watch() noexcept;

  HostTransport& transport_;
  at::Device device_;
  std::shared_ptr<NcclCommunicator> communicator_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<offload::Event> under_way_;
  Clock::time_point progress_;  ///< When a collective last ended, or began with none before it.
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace tessera::zero
