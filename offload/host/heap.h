#pragma once

#include <cstdint>

namespace tessera::offload {

/// Tells that `bytes` of the heap are being freed. If the process has grown since the last time,
/// the heap's free pages go back to the system; one of steady size pays nothing. Thread-safe.
///
/// glibc often cannot fit an aligned block into the hole that an equal one has left. Without this,
/// a backward pass on the CPU keeps most of its gradients resident, however early they are freed.
void trim_heap_after(int64_t bytes);

}  // namespace tessera::offload
