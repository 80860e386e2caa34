#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "zero/shards.h"

// Note [Writes to weights]
// Users may write to weights by any route, on any rank. Unless all ranks write the same, the next
// update would keep each shard as its owner has it, which no single process would. It would also
// erase the evidence, so the ranks compare before every update, and before the model is read out.
//
// Of a weight that each rank holds whole, they compare a checksum. A sharded one has no copies, but
// it is only written while it is gathered or moved, which the engine sees: `Parameter::writes` then
// takes in a checksum of the result, and stays so until the whole weight is replaced.
namespace tessera::zero {

/// Checks that the ranks hold one model. See Note [Writes to weights]. All is for the body of a
/// call.
class Replicas {
 public:
  explicit Replicas(Shards& shards) : shards_(shards), idle_(shards.units().size()) {}

  /// Starts one of the whole model, for the ranks to exchange before each update. The result waits
  /// for the device if it has to.
  std::function<uint32_t()> start_digest();
  /// `require_same` for all parameters, unless the digests of all ranks are equal.
  void compare(const std::vector<uint32_t>& digests);

  /// Throws `PeerError` on every rank if they differ in one of these parameters.
  void require_same(std::span<const size_t> parameters);
  void require_same();

  /// Runs `edit`, which may write to the memory of `pinned` units by any route, and which leaves
  /// the `shared` parameters, given in order, the same on all ranks.
  void watch(const std::map<Unit*, at::Tensor>& pinned, std::span<const size_t> shared,
             const std::function<void()>& edit);

 private:
  /// The last checksum of a unit that no update has changed. It is taken anew only now and then, or
  /// when a version has changed, since a frozen model may be most of the weights.
  struct Idle {
    std::optional<uint64_t> version;
    uint32_t checksum = 0;
  };

  uint32_t digest() const;

  Shards& shards_;
  std::vector<Idle> idle_;  ///< By unit.
  int64_t digests_ = 0;
  bool refused_ = false;  ///< Since the last update.
};

}  // namespace tessera::zero
