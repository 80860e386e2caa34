#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/optim/stock.h"
#include "tessera/engine.h"
#include "zero/shards.h"

namespace tessera::optim {

/// Where optimizers that are not fused step.
at::Device opaque_device(const zero::Plan& plan);

/// Runs an optimizer's own `step` on whole tensors. Each tensor has one rank that steps it, and
/// keeps its state, for good. That holds at stage 0 too, where replicas could drift apart.
class OpaqueStepper {
 public:
  OpaqueStepper(Optimizer& optimizer, zero::Shards& shards);

  /// Spreads those that have no rank yet, the largest first.
  void spread(std::span<const size_t> parameters);
  /// Overrides the ranks of these parameters.
  void assign(const std::map<size_t, int>& ranks);
  const std::map<size_t, int>& ranks() const { return ranks_; }
  int rank_of(size_t parameter) const { return ranks_.at(parameter); }

  // The rest is for the body of a call.
  void step(std::span<const size_t> parameters, float gradient_scale);
  /// What the optimizer serialises of this parameter's entry in its `state()`.
  StateDict read_state(size_t parameter);

 private:
  Optimizer& optimizer_;
  zero::Shards& shards_;
  std::map<size_t, int> ranks_;
  std::vector<int64_t> load_;  ///< Elements, by rank.
};

}  // namespace tessera::optim
