#pragma once

#include <cstdint>

namespace tessera::kernels {

inline constexpr uint32_t kChecksumStride = 0x9e3779b1;
inline constexpr uint32_t kChecksumFactor = 0x85ebca6b;

/// What the element at `index` adds to a checksum. It is one-to-one in `bits`, so a change of one
/// element always shows, and it depends on `index`, so another order does too.
constexpr uint32_t checksum_term(uint32_t bits, uint32_t index) {
  uint32_t term = bits + index * kChecksumStride;
  term = (term ^ (term >> 16)) * kChecksumFactor;
  return term ^ (term >> 15);
}

}  // namespace tessera::kernels
