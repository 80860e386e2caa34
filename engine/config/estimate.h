#pragma once

#include <cstdint>

#include "engine/config/settings.h"
#include "tessera/memory.h"

namespace tessera::config {

/// The bytes that one rank keeps for a model whose `parameters` all train under the main optimizer;
/// one that is not built in counts as Adam. Padding, pools and buffers are left out. `compute` is
/// the tier that computes: `host` for the CPU.
decltype(MemoryReport::use) estimate_memory(const Settings& settings, int64_t parameters, int ranks,
                                            MemoryTier compute = MemoryTier::device);

}  // namespace tessera::config
