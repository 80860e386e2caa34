#pragma once

#include <cstdint>

namespace tessera::offload {

constexpr int64_t align_down(int64_t bytes, int64_t alignment) { return bytes - bytes % alignment; }

constexpr int64_t align_up(int64_t bytes, int64_t alignment) {
  return align_down(bytes + alignment - 1, alignment);
}

/// How far `address` lies past a multiple of `alignment`.
inline int64_t misalignment(const void* address, int64_t alignment) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % alignment);
}

constexpr int64_t kHugePageBytes = 2 << 20;

/// More than any machine has, and small enough that aligning and adding sizes cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 60;

}  // namespace tessera::offload
