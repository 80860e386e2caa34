#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstddef>

#include "tests/support/simulated_device.h"

/// The memory of the simulated accelerator: host memory under addresses that the host cannot use.
namespace tessera::testing::simulated {

/// Caches blocks by stream and size, and never gives them back to the system.
c10::Allocator& allocator();

/// Once freed, `memory` is not reused until `stream` has done the work that it has by then.
void record_use(const c10::DataPtr& memory, c10::StreamId stream);

/// Moves `storage` to a block of `bytes`, keeping what fits.
void resize_storage(const c10::Storage& storage, size_t bytes);

/// Where the host finds `bytes` at a device address. Throws unless they lie within one block.
void* host_address(const void* device_address, size_t bytes);

/// Hold the simulator's lock to use them.
SimulatedCounters& counters();

}  // namespace tessera::testing::simulated
