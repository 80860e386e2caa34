#pragma once

#include <span>

#include "engine/config/estimate.h"
#include "engine/optim/optimizers.h"
#include "engine/setup/planning.h"

// Whether a model fits, by `config::estimate_memory` and the engine's working buffers. The checks
// throw `UsageError`, with the numbers, if it cannot fit the host's memory, the device's or the
// disk. Activations are not counted.
namespace tessera {

/// What is certain before the optimizers exist.
config::ModelSize size_of(const Model& model, std::span<const optim::OptimizerSpec> specs);

/// What the model's own copy of its parameters gives back to the host.
int64_t host_bytes_of(const Model& model);

/// Before anything is allocated.
void check_memory(const config::Settings& settings, const ShardingPlan& sharding,
                  const zero::Ranks& ranks, const config::ModelSize& size,
                  int64_t host_bytes_freed);

/// Once the weights are in place, and the optimizers tell what they will add.
void check_memory(const config::Settings& settings, const ShardingPlan& sharding,
                  optim::Optimizers& optimizers);

}  // namespace tessera
