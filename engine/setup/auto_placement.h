#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/config/estimate.h"
#include "engine/optim/optimizers.h"
#include "engine/setup/planning.h"
#include "zero/sharded_model.h"
#include "zero/tiers.h"

// Note [Automatic placement]
// Nothing tells what a model's activations take but running it. So the first window runs with as
// little on the device as can be, unless everything fits in a quarter of it. LibTorch keeps the
// memory that a pass has needed, so what is free after backward is free for good. The first update
// then fills that, before it allocates any state. The next two take some back if the device has
// turned out too full. The room never grows, since the first batch may have been the largest. When
// the state does, by a thaw or an EMA, the next three updates do the same again.
//
// All ranks choose from the least room that any has, since the order of their collectives and the
// rounding of their updates depend on the choice.
namespace tessera {

/// Inside a collective call. Places the units of `sharding` for the first window, and throws
/// `UsageError` if they cannot fit. The model's own copy will give `host_bytes_freed` back.
void place_at_first(ShardingPlan& sharding, const config::ModelSize& size, int64_t host_bytes_freed,
                    double spare_share, zero::Ranks& ranks, const LogSink& log);

/// `"placement": "auto"`. See Note [Automatic placement].
class AutoPlacement {
 public:
  /// `spare_share` of the device's memory stays free.
  AutoPlacement(zero::ShardedModel& sharded, optim::Optimizers& optimizers, double spare_share,
                LogSink log);

  /// After each backward.
  void measure();
  /// Inside a collective call, before an update. `order` is that of `Reducer::forward_order`.
  void revise(std::span<const int32_t> order, bool accumulates);

 private:
  /// The least that has been free since the last revision, and in all. The host's is one rank's.
  struct Measured {
    int64_t device_free = INT64_MAX;
    int64_t host_free = INT64_MAX;
    int64_t device_total = 0;
  };

  /// A rank's room for all that can move.
  struct Offer {
    int64_t device = 0;
    int64_t host = 0;
    int64_t spare = 0;          ///< Of the device, beyond that.
    bool is_tight = false;      ///< Less than half of what should be spare has been.
    int64_t offload_bytes = 0;  ///< Of buffers that the device gets once anything is offloaded.
    /// What its opaque optimizers will allocate, unless they have begun to.
    int64_t opaque_bytes = 0;
    bool has_opaque_state = false;
  };

  bool trains(const zero::Parameter& parameter) const;
  bool has_grown();
  Offer take_offer();
  void add_opaque_optimizers(Offer& offer) const;
  zero::Room room_beside_opaque_optimizers(const std::vector<Offer>& all, int64_t movable);
  zero::UnitBytes bytes_of(zero::Unit& unit) const;
  void move(std::span<zero::Unit* const> units, std::span<const zero::UnitPlacement> placements);

  zero::ShardedModel& sharded_;
  optim::Optimizers& optimizers_;
  double spare_share_;
  LogSink log_;
  int revisions_left_;
  int64_t largest_state_ = -1;  ///< In elements. Negative before the first update.
  int64_t backwards_ = 0;
  int64_t device_room_ = INT64_MAX;
  std::optional<int64_t> offload_bytes_;  ///< As of the first offer.
  Measured measured_;
};

}  // namespace tessera
