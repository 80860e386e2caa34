#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>

#include "tessera/export.h"

namespace tessera {

enum class MemoryKind {
  weights,
  gradients,
  masters,
  optimizer_state,   ///< Without what an opaque optimizer allocates for itself.
  gathered_weights,  ///< The pool that stage 3 gathers into.
  buffers,           ///< Communication and transfer buffers, and gradients on their way.
};
inline constexpr size_t kMemoryKinds = 6;

/// Where bytes rest. When the CPU computes, nothing rests on `device`.
enum class MemoryTier { device, host, nvme };
inline constexpr size_t kMemoryTiers = 3;

struct MemoryUse {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
};

/// What the engine holds on one rank. Activations are not the engine's.
///
/// When the CPU computes, tensors of 32 KiB or more that `forward` and `backward` make come from an
/// arena on huge pages, unless `tessera.recycle_memory` is false. They are ordinary tensors, and
/// may outlive the engine. The arena reserves as much address space as the machine has memory,
/// stays as large as recent passes needed, and is released with the last engine. It is not used
/// under `ulimit -v`, AddressSanitizer or LibTorch's memory profiler.
struct TESSERA_API MemoryReport {
  MemoryUse of(MemoryKind kind, MemoryTier tier) const;
  /// Summed over the tiers.
  MemoryUse of(MemoryKind kind) const;

  std::array<std::array<MemoryUse, kMemoryTiers>, kMemoryKinds> use = {};
  /// The part of the host's bytes that is locked in memory.
  /// Pinned buffers are allocated once, at their exact size, on the GPU's NUMA node.
  int64_t pinned_bytes = 0;
};

/// At stage 3: a unit of weights became whole on this rank, or ceased to be.
///
/// On a GPU, an RNN module is always a unit by itself. Where CPU ranks communicate over TCP, the
/// default unit is at least a sixth of the model or 2^22 elements, whichever is less.
struct WeightEvent {
  enum class Action { gather, release };

  Action action = Action::gather;
  std::string module;  ///< The unit's module, or its first and last as "first .. last".
  int64_t bytes = 0;
  int64_t total_bytes = 0;  ///< Of all units that are whole after this event.
};

/// Called from inside `forward` and `backward`. It must not call the engine.
using WeightSink = std::function<void(const WeightEvent&)>;

/// Prints the report as a table.
TESSERA_API std::ostream& operator<<(std::ostream& out, const MemoryReport& report);

}  // namespace tessera
