#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "integrations/command/bench/offload.h"
#include "tessera/world.h"

// The measurements behind the report. All are collective: the ranks work at once, and a rate is
// that of the slowest.
namespace tessera::bench {

using Json = nlohmann::ordered_json;

/// The median of three timings of `work`, after one that is not counted.
double median_seconds(const World& world, const std::function<void()>& work);

/// Copies of `bytes` each way between `gpu` and pinned and pageable memory.
Json probe_bus(const World& world, at::Device gpu, int64_t bytes);

/// The fused fp32 AdamW update of `numel` parameters on the CPU.
Json probe_update(const World& world, int64_t numel);

/// Reads and writes of a swap file of `bytes`, under the config's `aio` keys and under the "best"
/// of some others.
Json probe_disk(const World& world, const OffloadPlan& plan, int64_t bytes);

struct StepProbe {
  Json step;
  /// Of the device's bytes, those that offloading the optimizer leaves there.
  int64_t fixed_device_bytes = 0;
  /// Masters, optimizer state and gradients, on any tier.
  int64_t state_bytes = 0;
};

/// Trains the model twice, with and without overlap. "hidden_share" is null if nothing moves
/// between tiers.
StepProbe probe_step(const World& world, const OffloadPlan& plan);

}  // namespace tessera::bench
