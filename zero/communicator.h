#pragma once

#include <memory>
#include <vector>

#include "offload/store.h"
#include "offload/streams.h"
#include "zero/comm/ranks.h"
#include "zero/plan.h"
#include "zero/unit.h"

namespace tessera::zero {

/// Some of a unit's gradient, on the compute device. What no piece covers is zero.
struct Piece {
  Range range;
  at::Tensor values;
};

/// In the order of their ranges, which do not overlap.
using Pieces = std::vector<Piece>;

/// Moves and sums units on the device's channel. Nothing blocks, unless the run is synchronous.
/// Work is in order among itself, and follows what the caller has issued for the device.
class Communicator {
 public:
  /// Collective.
  Communicator(Ranks& ranks, const Plan& plan, offload::Store& store);

  /// Collective. Sends each rank its shard of `pieces` in `wire`'s dtype. To the unit's gradients,
  /// or over them unless `keep`, adds `factors[rank]` times what each rank has for this one.
  offload::Fence reduce(Unit& unit, std::shared_ptr<const Pieces> pieces, at::ScalarType wire,
                        std::vector<float> factors, bool keep);

  /// Adds `factor` times `pieces` to this rank's shard of the gradients and, for the other ranks'
  /// shards, to `held`. Each is overwritten unless it is to be kept.
  offload::Fence hold(Unit& unit, std::shared_ptr<const Pieces> pieces, float factor, bool keep_own,
                      Pieces held, bool keep_held);

  /// Collective. Fills the other ranks' shards of `whole`, a unit, from theirs.
  offload::Fence all_gather(const Unit& unit, const at::Tensor& whole,
                            std::vector<offload::Fence> after = {});
  /// Collective. Fills `whole` from the weights of a sharded unit.
  offload::Fence gather_weights(Unit& unit, const at::Tensor& whole);
  /// The reverse, for this rank's shard.
  offload::Fence keep_weights(Unit& unit, const at::Tensor& whole);

  /// Later work also follows the current stream, whichever is current then. See Note [The model's
  /// streams].
  void follow_current_stream() { followed_.add_current(channel_.device()); }
  /// Follows the other streams at once, since the model may destroy them after its pass.
  void catch_up();

  /// Advances what is under way. See Note [Staged work].
  void poll() { channel_.poll(); }

 private:
  /// One rank's term of a sum.
  struct Addend {
    const Pieces* pieces;
    float factor;
  };

  class Reduction;

  /// `touched` is the array that the rounds read or write, if any.
  offload::Fence run(const char* verb, const Unit& unit, const offload::Array* touched,
                     Rounds rounds, std::vector<offload::Fence> after = {});
  Exchange exchange_of_shards(const Unit& unit, const at::Tensor& whole) const;
  void add(const Piece& out, bool keep, const std::vector<Addend>& addends) const;
  void deposit(Unit& unit, Range part, bool keep, std::vector<Addend> addends);
  at::Tensor outgoing(const Pieces& pieces, Range part, at::ScalarType wire, int peer);
  at::Tensor box(std::vector<at::Tensor>& boxes, int rank, at::ScalarType dtype, int64_t numel);

  int rank_;
  int size_;
  Channel& channel_;
  offload::Store& store_;
  int64_t round_numel_;  ///< The most that goes to one rank in one exchange of a reduction.
  std::vector<at::Tensor> outboxes_;
  std::vector<at::Tensor> inboxes_;
  offload::StreamSet followed_;  ///< Since the last work, which the next one follows anyway.
};

}  // namespace tessera::zero
