#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "kernels/rules.h"
#include "zero/chunks.h"
#include "zero/shards.h"

namespace tessera::zero {

/// How one parameter is updated.
struct Assignment {
  kernels::Rule rule;
  double gradient_scale = 1;
  kernels::RandomBits random = {};  ///< For compact state, from the parameter's first element.
};

/// By parameter.
using Assignments = std::span<const std::optional<Assignment>>;

/// The fused update of some units, streamed from any tier.
class UpdatePass {
 public:
  /// Allocates their state, and copies all that it needs of the parameters and `assignments`. So
  /// `update` may run on another thread, and touches only the unit's arrays.
  UpdatePass(Shards& shards, std::span<Unit* const> units, Assignments assignments,
             offload::Lane lane);

  /// For each of the units, in their order. Weights that rest on the device are then in the order
  /// of the current stream, and any others in that of their array.
  void update(Unit& unit);

 private:
  struct Segment {
    Range range;
    Assignment assignment;  ///< Its random bits start with the segment.
    int64_t step = 1;
  };
  struct Job {
    Unit* unit = nullptr;
    Range range;
    std::vector<Segment> segments = {};
    std::array<bool, kernels::kStateSlots> slots = {};
    /// False if the masters are known to be current. See Note [Edits under offload].
    bool reads_weights = true;
  };
  struct Leases {
    offload::Lease gradients;
    double gradient_weight = 1;
    offload::Lease weights;
    offload::Lease masters;
    std::array<offload::Lease, kernels::kStateSlots> state;
    std::array<offload::Lease, 2> exponents;
  };

  static std::vector<Job> plan(std::span<Unit* const> units, Assignments assignments,
                               int64_t chunk_numel);
  static Job job_for(const Chunk& chunk, Assignments assignments);
  static Leases open(const Job& job);
  static offload::TensorUpdate update_of(const Job& job, const Segment& segment, Leases& leases);
  void run(const Job& job, Leases& leases) const;
  void round_the_rest(const Job& job, Leases& leases) const;

  const offload::OffloadOptions& options_;
  offload::Lane lane_;
  ReadAhead<Leases, Job> jobs_;
};

}  // namespace tessera::zero
