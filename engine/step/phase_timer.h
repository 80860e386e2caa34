#pragma once

#include <c10/util/ScopeExit.h>

#include <chrono>
#include <optional>
#include <utility>

#include "engine/monitor/step_metrics.h"
#include "offload/stream.h"

namespace tessera {

/// For `wall_clock_breakdown`. It waits for the device at both ends of a phase, and does nothing
/// unless it is enabled.
class PhaseTimer {
 public:
  using Phase = double monitor::PhaseTimes::*;

  PhaseTimer(c10::Device device, bool enabled) : device_(device), enabled_(enabled) {}

  template <class Work>
  void time(Phase phase, const Work& work) {
    // The engine may be called again from inside `forward` or a recomputation.
    if (!enabled_ || (depth_ > 0 && phase != &monitor::PhaseTimes::autograd)) return work();
    ++depth_;
    const auto leave = c10::make_scope_exit([this] { --depth_; });
    const auto start = now();
    work();
    times_.*phase += std::chrono::duration<double, std::milli>(now() - start).count();
  }

  /// Since the last call.
  std::optional<monitor::PhaseTimes> take() {
    return enabled_ ? std::optional(std::exchange(times_, {})) : std::nullopt;
  }

 private:
  std::chrono::steady_clock::time_point now() const {
    offload::Event::now(device_).wait();
    return std::chrono::steady_clock::now();
  }

  c10::Device device_;
  bool enabled_;
  int depth_ = 0;
  monitor::PhaseTimes times_;
};

}  // namespace tessera
