#pragma once

#include <functional>
#include <vector>

#include "zero/shards.h"

namespace tessera::zero {

/// Starts to take, for each parameter, the sum of squares of this rank's shard of its gradient. The
/// result gives them, with 0 for those not `wanted`, and waits for the device if it has to.
std::function<std::vector<double>()> squared_norms(Shards& shards, const std::vector<bool>& wanted);

}  // namespace tessera::zero
