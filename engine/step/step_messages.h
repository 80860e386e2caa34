#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "engine/step/train_step.h"

namespace tessera {

/// All that a rank has to tell the others at a boundary, so that one exchange is enough. See Note
/// [Control exchanges of a step].
struct TrainStep::RankSummary {
  static auto fields(auto& self) {
    return std::tie(self.optimizers, self.weights_digest, self.statistics, self.gradients,
                    self.norms, self.loss, self.save_has_ended);
  }

  optim::OptimizersDigest optimizers;
  uint32_t weights_digest = 0;
  std::vector<int64_t> statistics;
  zero::GradientUsage gradients;
  optim::SquaredNorms norms;
  LossSum loss;
  bool save_has_ended = false;
};

/// The same on every rank.
struct TrainStep::StepOutcome {
  bool applied = false;
  std::vector<bool> used = {};      ///< By parameter: it is in an optimizer, and has a gradient.
  std::vector<int32_t> order = {};  ///< Of the units' updates.
  double grad_scale = 0;            ///< Turns the summed gradients into their unscaled mean.
  std::optional<std::string> overflow = {};  ///< A parameter whose gradient is not finite.
  LossSum loss = {};
};

}  // namespace tessera
