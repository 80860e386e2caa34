#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include "engine/config/settings.h"
#include "tessera/memory.h"

namespace tessera {

/// Adds to LibTorch's error, once, what takes the device's memory and which keys would make room.
/// The error keeps its type, which programs may catch. `held` is what the engine has allocated.
void explain_out_of_memory(c10::OutOfMemoryError& error, const config::Settings& settings,
                           c10::Device device, const MemoryReport& held);

}  // namespace tessera
