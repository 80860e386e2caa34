#pragma once

#include "tests/engine/harness/nets.h"
#include "tests/engine/property/draw.h"

namespace tessera::testing {

/// The model and the data of a draw. Its blocks are named "b0", "b1", ...
class DrawnNet : public Net {
 public:
  DrawnNet(Draw draw, uint64_t seed);

  at::Tensor loss(const Batch& batch) override;
  /// What that micro-batch's loss is a mean over; at times 0.
  double weight_of(const Batch& batch) const;

  /// The parameters of the blocks that `chosen` takes.
  std::vector<at::Tensor> parameters_where(
      const std::function<bool(const BlockDraw&)>& chosen) const;
  /// Those of no block, which always train.
  std::vector<at::Tensor> outer_parameters() const;
  /// Those that an edit halves: the first block's.
  StateDict edited_parameters() const;

  bool recomputes = false;

 private:
  using Function = std::function<at::Tensor(const at::Tensor&)>;
  Function build(Layer layer, torch::nn::Module& block) const;
  uint64_t chance(const Batch& batch, uint64_t salt) const;

  Draw draw_;
  torch::nn::Embedding embedding_{nullptr};
  at::Tensor head_;
  std::vector<std::shared_ptr<torch::nn::Module>> blocks_;
  std::vector<Function> functions_;
};

}  // namespace tessera::testing
