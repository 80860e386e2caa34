#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/rules.h"
#include "offload/array.h"
#include "offload/compute.h"
#include "zero/gradient_shard.h"
#include "zero/layout.h"
#include "zero/parameter.h"
#include "zero/state_array.h"

// Note [Masters]
// In fp32 and fp64 the weights are the masters. A 16-bit weight has an fp32 master, which counts
// only while it rounds to that weight. So an edit by any route wins, and masters can start as
// zeros. A compact master has the weight as its top 16 bits, so an edit wins there too. With 24
// bits it keeps the correction, which is less than half of the weight's last place.
namespace tessera::zero {

struct UnitPlacement {
  bool operator==(const UnitPlacement&) const = default;

  offload::Placement weights = {};
  offload::Placement gradients = {};
  offload::Placement state = {};  ///< The update runs on its device.
};

struct UnitPlan {
  at::ScalarType dtype = at::kFloat;
  at::ScalarType gradient_dtype = at::kFloat;
  int rank = 0;  ///< Within its shard group, as are all ranks that a unit speaks of.
  int ranks = 1;
  bool is_replica = false;     ///< Its shard group is not the first.
  Range secondary_shard = {};  ///< Empty unless it has one.
  at::Device secondary_device = at::kCPU;
  bool shards_state = false;
  bool shards_weights = false;
  UnitPlacement placement = {};
  kernels::StateFormat format = {};
};

/// A flat run of parameters that is reduced, updated and gathered as one. All its arrays are
/// indexed from the start of the unit, whichever part of it they hold.
class Unit {
 public:
  Unit(offload::OffloadContext& context, const UnitLayout& layout, UnitPlan plan);

  const std::string& name() const { return name_; }
  const UnitPlan& plan() const { return plan_; }
  const UnitPlacement& placement() const { return plan_.placement; }
  Range whole() const { return {0, numel_}; }
  /// The part whose gradient `rank` sums.
  Range shard(int rank) const;
  /// The part that `rank` updates: its shard, or at stage 0 everything.
  Range owned_by(int rank) const { return plan_.shards_state ? shard(rank) : whole(); }
  Range owned() const { return owned_by(plan_.rank); }
  /// The part whose weights this rank keeps.
  Range kept() const { return plan_.shards_weights ? owned() : whole(); }
  int64_t bytes() const { return numel_ * static_cast<int64_t>(c10::elementSize(plan_.dtype)); }

  offload::Array& weights() { return weights_; }
  /// See Note [Secondary shards].
  offload::Array& secondary_shard() { return secondary_shard_; }
  bool has_secondary_shard() const { return static_cast<bool>(secondary_shard_); }
  GradientShard& gradient_shard() { return gradients_; }
  // These hold the owned part, and start as zeros when they are first asked for.
  offload::Array& gradients() { return gradients_.sums(); }
  /// In fp32, or the corrections of 24-bit masters.
  offload::Array& masters();
  StateArray& state(int slot);
  /// In which its masters and state are computed.
  at::ScalarType full_precision() const { return offload::full_precision(plan_.dtype); }
  bool needs_masters() const {
    return plan_.dtype != full_precision() && plan_.format.master_bits != 16;
  }
  bool has_compact_masters() const { return plan_.format.master_bits != 32; }
  bool has_masters() const { return static_cast<bool>(masters_); }
  bool has_state(int slot) const { return static_cast<bool>(state_.at(slot)); }

  /// A further array of the owned part. It rests with the state for as long as it lives.
  std::shared_ptr<offload::Array> add_state();
  int64_t added_states() const;
  /// The same on all ranks, since it counts those that have gone too.
  int64_t states_ever_added() const { return std::ssize(added_); }

  /// Adds, by tier, what it has allocated so far and `move_to` may move.
  void count_movable_bytes(std::array<int64_t, kMemoryTiers>& bytes) const;
  /// Waits until all its arrays are there. Only sharded weights and gradients can move.
  void move_to(const UnitPlacement& placement);
  /// Frees all but the weights.
  void drop_state();

  /// An owned part's values in full precision, as a new tensor. See Note [Masters].
  at::Tensor read_values(Range part, at::Device device);
  /// Sets an owned part's weights and, if `values` are more precise than those, their masters.
  void write_values(Range part, const at::Tensor& values);

  std::vector<Parameter*> parameters;
  /// Set while the update is pending. Until it passes, the worker alone uses the unit's arrays.
  std::optional<offload::Event> pending_update;
  /// Of the owned weights as the last update left them. See Note [Edits under offload].
  at::Tensor updated_checksum;
  bool secondary_is_current = false;

 private:
  offload::Array beside_state(MemoryKind kind, at::ScalarType dtype, Range range);

  offload::OffloadContext& context_;
  std::string name_;
  int64_t numel_;
  UnitPlan plan_;
  offload::Array weights_;
  offload::Array secondary_shard_;
  GradientShard gradients_;
  offload::Array masters_;
  std::array<StateArray, kernels::kStateSlots> state_;
  std::vector<std::weak_ptr<offload::Array>> added_;
};

}  // namespace tessera::zero
