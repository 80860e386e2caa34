#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tessera::monitor {

/// In milliseconds.
struct PhaseTimes {
  double forward = 0;
  double backward = 0;
  double autograd = 0;  ///< The part of `backward` that does not wait for other ranks at its ends.
  double step = 0;
};

struct OptimizerMetrics {
  std::string name;  ///< Empty for the main one.
  double grad_norm = 0;
  // By group, for the next update. Unset where the optimizer does not tell.
  std::vector<std::optional<double>> rates = {};
  std::vector<std::optional<double>> momenta = {};
};

/// All that the log, the monitors and the tuner learn of one accumulation boundary.
struct StepMetrics {
  bool applied = false;
  int64_t global_steps = 0;
  int64_t global_samples = 0;
  int64_t skipped_steps = 0;
  int64_t samples = 0;              ///< Of this window.
  std::optional<double> loss = {};  ///< The mean over all ranks, if someone wants it.
  double loss_scale = 1;
  std::vector<OptimizerMetrics> optimizers = {};
  std::optional<PhaseTimes> times = {};
};

}  // namespace tessera::monitor
