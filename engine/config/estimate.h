#pragma once

#include <cstdint>

#include "engine/config/settings.h"
#include "tessera/memory.h"

namespace tessera::config {

/// In elements.
struct ModelSize {
  /// Counts parameters that train under `optimizer`. Returns false, and counts no state, unless
  /// that is built in.
  bool add_trained(int64_t numel, const std::optional<OptimizerSettings>& optimizer);

  int64_t parameters = 0;
  int64_t trained = 0;
  int64_t state_elements = 0;   ///< Of fused optimizers, which rest in the shards.
  int64_t opaque_elements = 0;  ///< Of the state of optimizers that step whole tensors.
  int64_t persistent = 0;       ///< Parameters that stay whole at stage 3.
};

/// The bytes that one rank keeps for a model: the one estimate behind `tessera check`, `tessera
/// tune` and the memory check of `initialize`.
/// Padding, pools and buffers are left out. `compute` is
/// the tier that computes: `host` for the CPU.
decltype(MemoryReport::use) estimate_memory(const Settings& settings, const ModelSize& model,
                                            int ranks, MemoryTier compute);

/// The same where all `parameters` train under the main optimizer. One that is not built in counts
/// as Adam.
decltype(MemoryReport::use) estimate_memory(const Settings& settings, int64_t parameters, int ranks,
                                            MemoryTier compute = MemoryTier::device);

}  // namespace tessera::config
