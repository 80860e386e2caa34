#pragma once

#include <memory>
#include <span>
#include <vector>

#include "offload/array.h"
#include "zero/parameter.h"

// Note [Gradients that leave the device]
// They cross the bus as a mean in the model's dtype. The host is the scarce part of an offloaded
// step, so it touches them as little as it can:
// - A window's only contribution *lands* in pinned memory, and the update reads it there. Once a
//   shard has needed fp32 sums, it keeps those instead. The update gives the same bits either way.
// - The squares for the norm are taken as the last contribution leaves: on the device if it is the
//   only one, and otherwise on the host, while the new sums are in the cache. A call of `sums`
//   drops them, and that step's norm may then differ in its last bits.
namespace tessera::zero {

using offload::Range;

/// One reduction's place among those that a unit has in a window.
struct Contribution {
  bool keep = false;         ///< It adds to earlier ones.
  bool last = false;         ///< No later one is expected.
  double window_weight = 1;  ///< See `BackwardPass`.
};

/// Sums of squares, of a part of the gradient of each of these parameters.
struct PartialSquares {
  /// Of those of `parameters` that reach into `part`, whose gradient is `weight` times `values`.
  static PartialSquares of(std::span<const Parameter* const> parameters, Range part,
                           const at::Tensor& values, double weight, int threads);

  std::vector<size_t> parameters = {};
  at::Tensor sums = {};  ///< In fp64, on the device of the values.
  double factor = 1;
};

/// The gradients that a rank owns of one unit. See Note [Gradients that leave the device].
class GradientShard {
 public:
  GradientShard(offload::OffloadContext& context, offload::Placement placement,
                at::ScalarType dtype, Range range);

  /// For any use but the update's. They start as zeros when they are first asked for.
  offload::Array& sums();

  /// The gradient is `weight` times `values`.
  struct Source {
    offload::Array& values;
    double weight;
  };
  Source source();

  /// Takes `weight` times `mean` from the compute device. The parts of a contribution come in
  /// order, and cover the range. `mean` may be reused after the event.
  offload::Event receive(Range part, const at::Tensor& mean, double weight,
                         Contribution contribution, std::span<const Parameter* const> parameters);
  /// Those that `receive` has taken of the present gradient. Null if it has not.
  const std::vector<PartialSquares>* squares() const;

  int64_t bytes() const { return sums_.bytes() + landed_.bytes(); }
  void move_to(const offload::Placement& placement);
  void drop();

 private:
  void add_landed_to_sums();

  offload::OffloadContext& context_;
  offload::Placement placement_;
  at::ScalarType dtype_;
  Range range_;
  offload::Array sums_;
  offload::Array landed_;  ///< Never beside `sums_`.
  double landed_weight_ = 1;
  std::shared_ptr<std::vector<PartialSquares>> squares_;
};

}  // namespace tessera::zero
