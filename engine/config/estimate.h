#pragma once

#include <cstdint>

#include "engine/config/settings.h"
#include "tessera/memory.h"

namespace tessera::config {

/// In elements.
struct ModelSize {
  int64_t parameters = 0;
  int64_t trained = 0;
  int64_t state_elements = 0;  ///< Of all the optimizers' arrays.
};

/// The bytes that one rank keeps for a model. Padding, pools and buffers are left out. `compute` is
/// the tier that computes: `host` for the CPU.
decltype(MemoryReport::use) estimate_memory(const Settings& settings, const ModelSize& model,
                                            int ranks, MemoryTier compute);

/// The same where all `parameters` train under the main optimizer. One that is not built in counts
/// as Adam.
decltype(MemoryReport::use) estimate_memory(const Settings& settings, int64_t parameters, int ranks,
                                            MemoryTier compute = MemoryTier::device);

}  // namespace tessera::config
