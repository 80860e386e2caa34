#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tessera/memory.h"

// The arithmetic of automatic placement: which tier each part of each unit gets.
namespace tessera::zero {

/// A value for each part of a unit.
template <class T>
struct ByPart {
  T weights{};
  T gradients{};
  T state{};  ///< Masters and optimizer state.
};

/// One rank's bytes. A part that cannot leave the device counts as 0.
using UnitBytes = ByPart<int64_t>;

struct Room {
  int64_t device = 0;
  int64_t host = 0;
  bool has_nvme = false;  ///< Without it, the host takes what is left, room or not.
};

/// Gives the device, in the order of `units`, what saves most for its size: first weights, which
/// would cross the bus twice in every micro-batch; then, if a window `accumulates`, gradients; and
/// then state, each with its gradient. The host takes the rest in the same order.
std::vector<ByPart<MemoryTier>> choose_tiers(std::span<const UnitBytes> units, Room room,
                                             bool accumulates);

/// What those tiers put on `tier`.
UnitBytes bytes_on(MemoryTier tier, std::span<const UnitBytes> units,
                   std::span<const ByPart<MemoryTier>> tiers);

inline int64_t sum_of(const UnitBytes& bytes) {
  return bytes.weights + bytes.gradients + bytes.state;
}

}  // namespace tessera::zero
