#pragma once

#include <cstdint>
#include <optional>

#include "offload/array.h"

namespace tessera::zero {

/// What is sharded, where it rests, and how much may be on its way. Sizes count elements.
struct Plan {
  bool shards_state() const { return stage >= 1; }
  bool shards_gradients() const { return stage >= 2; }
  bool shards_weights() const { return stage >= 3; }
  bool uses_files() const {
    return (offloaded_state && offloaded_state->file) ||
           (offloaded_weights && offloaded_weights->file);
  }

  int stage = 0;
  at::Device device = at::kCPU;
  at::ScalarType accumulation = at::kFloat;
  /// Of gradients between ranks. Unset, they travel as they are.
  std::optional<at::ScalarType> communication = {};

  /// Of masters and optimizer state, for the share `offload_ratio` of the units.
  std::optional<offload::Placement> offloaded_state = {};
  double offload_ratio = 1;
  std::optional<offload::Placement> offloaded_weights = {};

  int64_t unit_numel = 0;
  /// Weights that may be gathered ahead of their use, and that may stay gathered after it.
  int64_t prefetch_numel = 0;
  int64_t keep_numel = 0;
  bool overlap = true;
  bool caches_cpu_memory = true;  ///< See Note [Recycling].
};

}  // namespace tessera::zero
