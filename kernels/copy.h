#pragma once

#include <cstddef>

namespace tessera::kernels {

/// Copies straight to memory, without first fetching the lines that it overwrites. That halves the
/// time where another core has read them last. Later stores of this thread follow it in order.
void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace tessera::kernels
