#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "offload/compute.h"
#include "offload/context.h"
#include "offload/stream_set.h"
#include "zero/comm/ranks.h"
#include "zero/plan.h"
#include "zero/unit.h"

// Note [Sums of 16-bit gradients]
// A reduce-scatter in 16 bits would round after every addition. So within a machine such gradients
// travel by an all-to-all, which moves no more bytes, and each rank sums its shard in fp32. Between
// machines an all-to-all would cross the network once for each rank, where a ring or a relay
// crosses it once for each machine, so there they are widened and go through the fp32
// reduce-scatter.
namespace tessera::zero {

/// Some of a unit's gradient, on the compute device. What no slice covers is zero.
struct GradSlice {
  Range range;
  at::Tensor values;
};

/// In the order of their ranges, which do not overlap.
using GradSlices = std::vector<GradSlice>;

/// Moves and sums units on the device's `CommStream`. Nothing blocks, unless the run is
/// synchronous. Work is in order among itself, and follows what the caller has issued for the
/// device.
class Communicator {
 public:
  /// Collective.
  Communicator(Ranks& ranks, const Plan& plan, offload::OffloadContext& context);

  /// See Note [Hybrid sharding].
  const Partition& replicas() const { return replicas_; }

  // Ranks and shards below are those of this rank's shard group.

  /// Collective. Adds, to this rank's shard of the unit's gradients, `factors[rank]` times what
  /// each rank's `slices` have there, or overwrites it, as `contribution` says. The sums are always
  /// in the unit's full precision; the values travel in `wire`'s dtype or a wider one. The `last`
  /// one is then summed over the replicas too.
  offload::Event reduce_scatter(Unit& unit, std::shared_ptr<const GradSlices> slices,
                                at::ScalarType wire, std::vector<double> factors,
                                Contribution contribution);

  /// Collective. That sum over the replicas by itself, as a contribution without slices.
  offload::Event all_reduce(Unit& unit, Contribution contribution);

  /// Adds `factor` times `slices` to this rank's shard of the gradients and, for the other ranks'
  /// shards, to `held`. Each is overwritten unless it is to be kept.
  offload::Event accumulate(Unit& unit, std::shared_ptr<const GradSlices> slices, double factor,
                            bool keep_own, GradSlices held, bool keep_held);

  /// Collective. Fills the other ranks' shards of `whole`, a unit, from theirs.
  offload::Event all_gather(const Unit& unit, const at::Tensor& whole,
                            std::vector<offload::Event> after = {});
  /// The same for the weights of a pending unit. It goes on after the collective call, until
  /// `finish_background`.
  offload::Event all_gather_when_updated(Unit& unit);
  void finish_background() { stream_.finish_background(); }
  /// Collective. Fills `whole` from the weights of a sharded unit, once they are updated.
  offload::Event gather_weights(Unit& unit, const at::Tensor& whole);
  /// The same from the secondary shards, which that has left.
  offload::Event gather_secondary(Unit& unit, const at::Tensor& whole);
  /// The reverse, for this rank's shards.
  offload::Event keep_weights(Unit& unit, const at::Tensor& whole);

  /// Later work also follows the current stream, whichever is current then. See Note [The model's
  /// streams].
  void follow_current_stream() { followed_.add_current(stream_.device()); }
  /// Follows the other streams at once, since the model may destroy them after its pass.
  void catch_up();

  /// What it has yet to allocate on the device if gradients of this element size are to leave it.
  int64_t unmade_outgoing_bytes(int64_t element_bytes) const;

  /// Advances what is under way. See Note [Staged work].
  void poll() { stream_.poll(); }

 private:
  /// One rank's term of a sum.
  struct Addend {
    const GradSlices* slices;
    double factor;
  };

  class ReduceScatter;

  /// A mean on its way off the device.
  struct Outgoing {
    at::Tensor buffer;
    offload::Event gone;
  };

  /// `touched` is where the array rests that the rounds read or write, if there is one.
  /// Rounds that `block` need the results of their collectives before they return.
  offload::Event run(const char* verb, const Unit& unit, const offload::Placement* touched,
                     Rounds rounds, std::vector<offload::Event> after = {}, bool block = false);
  Rounds all_gather_of(const Unit& unit, const at::Tensor& whole) const;
  void keep_secondary(Unit& unit, const at::Tensor& whole) const;
  /// Like `deposit`, of the sum over the replicas.
  void deposit_for_all(Group& world, Unit& unit, Range part, Contribution contribution,
                       std::vector<Addend> addends);
  std::function<void(Group&)> traced(const char* verb, const Unit& unit, Rounds rounds) const;
  const offload::Placement& prepare_gradients(Unit& unit) const;
  void add(const GradSlice& out, bool keep, const std::vector<Addend>& addends) const;
  void sum_up(std::span<const offload::TensorSum> sums) const;
  static void plan_sums(std::vector<offload::TensorSum>& sums, const GradSlice& out, bool keep,
                        const std::vector<Addend>& addends);
  /// The sum of the addends is `weight` times a mean of gradients.
  void deposit(Unit& unit, Range part, Contribution contribution, std::vector<Addend> addends,
               double weight);
  /// The start of a buffer of `bytes` or more, which is made when it is first needed.
  at::Tensor scratch(at::Tensor& buffer, int64_t bytes, at::ScalarType dtype, int64_t numel);

  Partition shard_groups_;
  Partition replicas_;
  std::optional<Partition> secondary_groups_;
  int rank_;
  int size_;
  CommStream& stream_;
  offload::OffloadContext& context_;
  int64_t round_numel_;  ///< The most that one rank gets from one round of a reduce-scatter.
  /// Gradients are packed into one buffer for a collective, instead of being sent where they lie.
  bool packs_;
  bool keeps_16_bits_;  ///< See Note [Sums of 16-bit gradients].
  at::Tensor packed_;
  at::Tensor replica_sums_;
  double earlier_weight_ = 1;  ///< Of the gradients that `deposit_for_all` is replacing.
  /// Used in turn. A gather queues behind a wait for one, so there are enough for a large tensor.
  std::array<Outgoing, 4> outgoing_;
  std::vector<at::Tensor> outboxes_;
  std::vector<at::Tensor> inboxes_;
  offload::StreamSet followed_;  ///< Since the last work, which the next one follows anyway.
};

}  // namespace tessera::zero
