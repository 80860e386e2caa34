#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "kernels/rules.h"
#include "offload/array.h"

namespace tessera::zero {

inline constexpr int64_t kUnitsAhead = 2;

/// What is sharded, where it rests, and how much may be on its way. Sizes count elements.
struct Plan {
  bool shards_state() const { return stage >= 1; }
  bool shards_gradients() const { return stage >= 2; }
  bool shards_weights() const { return stage >= 3; }
  bool uses_files() const {
    return spill_file || (offloaded_state && offloaded_state->file) ||
           (offloaded_weights && offloaded_weights->file);
  }

  int stage = 0;
  at::Device device = at::kCPU;
  at::ScalarType accumulation = at::kFloat;
  /// Of gradients between ranks. Unset, they travel as they are.
  std::optional<at::ScalarType> communication = {};
  /// Of the units that can have it.
  kernels::StateFormat state_format = {};
  uint64_t rounding_seed = 0;

  /// Of masters and optimizer state, for the share `offload_ratio` of the units.
  std::optional<offload::Placement> offloaded_state = {};
  double offload_ratio = 1;
  std::optional<offload::Placement> offloaded_weights = {};
  /// Under automatic placement, for what the host has no room for.
  std::shared_ptr<offload::SwapFile> spill_file = {};

  int64_t unit_numel = 0;
  /// Weights that may be gathered ahead of their use, and that may stay gathered after it.
  int64_t prefetch_numel = 0;
  int64_t keep_numel = 0;
  /// What those may grow to for large tensors: for `kUnitsAhead` units, and for a forward's last.
  int64_t large_prefetch_numel = 0;
  int64_t large_keep_numel = 0;
  bool overlap = true;
  bool overlaps_update = false;   ///< See Note [The overlapped update].
  bool caches_cpu_memory = true;  ///< See Note [Recycling].
};

}  // namespace tessera::zero
