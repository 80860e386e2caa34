#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>

// A rank's side of the protocol in ranks.py, over standard input and output.
namespace tessera::peers {

struct Step {
  /// Seconds on the clock that all processes share: the start, and the ends of the three phases.
  std::array<double, 4> marks = {};
  int64_t faults = 0;
  std::optional<double> loss = {};
  std::optional<double> norm = {};
  int64_t device_peak = 0;
};

using Phase = std::function<void()>;
using TakeStep = std::function<Step(int64_t micro_batch)>;

/// Runs the phases of one step, and fills in its marks and page faults.
Step time_phases(const Phase& forward, const Phase& backward, const Phase& update);

/// Takes steps as the driver asks, until the input ends.
void serve(const std::function<TakeStep()>& set_up);

/// Takes `count` steps without a driver. Prints each, and the medians of all but the first two.
void print_steps(const TakeStep& take_step, int count, int64_t micro_batch);

}  // namespace tessera::peers
