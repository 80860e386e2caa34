#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/rules.h"
#include "zero/shards.h"

// The passes over a rank's owned gradients and state. What does not rest where it is computed
// streams through in chunks: one is read and another written while a third is worked on.
namespace tessera::zero {

struct Assignment {
  kernels::Rule rule;
  float gradient_scale = 1;
};

/// For each parameter, the sum of squares of this rank's shard of its gradient; 0 unless `wanted`.
std::vector<double> squared_norms(Shards& shards, const std::vector<bool>& wanted);

/// For `CollectiveOrder::run_collectives`. Updates the parameters that have an assignment, and
/// publishes each unit while the next is updated.
void update(Shards& shards, std::span<const std::optional<Assignment>> assignments);

}  // namespace tessera::zero
