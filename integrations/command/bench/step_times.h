#pragma once

#include <algorithm>
#include <functional>

#include "tessera/engine.h"

namespace tessera::bench {

/// Runs `Engine::forward` on one micro-batch, and returns the loss.
using RunForward = std::function<at::Tensor()>;

/// Seconds that the parts of a step take on the slowest rank, each by itself.
struct PhaseSeconds {
  /// The least that the step can take: the update can hide behind one forward alone.
  double bound() const { return backward + forward + std::max(0.0, update - first_forward); }

  double forward = 0;   ///< Of all its micro-batches.
  double backward = 0;  ///< Likewise.
  double first_forward = 0;
  double update = 0;
};

// Both are collective, start at an accumulation boundary, and give the median of `steps` steps.

/// It waits for the device and the update between the phases.
PhaseSeconds time_phases(Engine& engine, const RunForward& forward, int steps);

/// From the end of one step to that of the next in a plain loop, once two have warmed it up.
double time_step(Engine& engine, const RunForward& forward, int steps);

}  // namespace tessera::bench
