#pragma once

#include <array>

#include "tessera/memory.h"

namespace tessera::offload {

inline constexpr std::array<const char*, kMemoryKinds> kKindNames = {
    "weights", "gradients", "masters", "optimizer state", "gathered weights", "buffers"};
inline constexpr std::array<const char*, kMemoryTiers> kTierNames = {"device", "host", "nvme"};

}  // namespace tessera::offload
