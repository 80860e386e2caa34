#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "kernels/rules.h"
#include "offload/array.h"
#include "zero/comm/partition.h"

// Note [Hybrid sharding]
// The ranks of a *shard group* divide the state among them. Other shard groups hold the same again,
// and the ranks that have one shard are its *replicas*. Gathers and reduce-scatters stay within a
// shard group. The replicas all-reduce their sums with the window's last reduction, and then make
// the same update. Wherever a shard must count once, the first shard group has it.
//
// Note [Secondary shards]
// Under hpZ, a rank keeps a part of each unit that it gathers, so that backward can gather it again
// from a smaller group. Whatever may change the weights outdates those parts, maybe on one rank
// alone. So backward begins by agreeing on the units whose parts are current on every rank, and
// gathers the others in the usual way.
namespace tessera::zero {

inline constexpr int64_t kUnitsAhead = 2;

/// What is sharded, where it rests, and how much may be on its way. Sizes count elements.
struct Plan {
  bool shards_state() const { return stage >= 1; }
  bool shards_gradients() const { return stage >= 2; }
  bool shards_weights() const { return stage >= 3; }
  bool has_replicas() const { return shard_groups.part_count() > 1; }
  bool uses_files() const {
    return spill_file || (offloaded_state && offloaded_state->file) ||
           (offloaded_weights && offloaded_weights->file);
  }

  int stage = 0;
  Partition shard_groups = {};                     ///< See Note [Hybrid sharding].
  std::optional<Partition> secondary_groups = {};  ///< See Note [Secondary shards].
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
