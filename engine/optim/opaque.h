#pragma once

#include <map>
#include <span>
#include <vector>

#include "engine/optim/stock.h"
#include "zero/shards.h"

namespace tessera::optim {

/// Where optimizers that are not fused step.
at::Device opaque_device(const zero::Plan& plan);

/// Runs an optimizer's own `step` on whole tensors. Each tensor has one rank that steps it, and
/// keeps its state, for good. That holds at stage 0 too, where replicas could drift apart. Unless
/// the optimizer treats each tensor on its own, that is rank 0 for all of them.
class OpaqueStepper {
 public:
  OpaqueStepper(Optimizer& optimizer, zero::Shards& shards, bool per_tensor);

  /// As it was declared.
  bool per_tensor() const { return per_tensor_; }
  /// Whether the tensors are spread over the ranks now.
  bool spreads() const { return spreads_; }
  /// Whether this rank's optimizer runs at all.
  bool runs_here() const { return spreads_ || shards_.ranks().rank() == 0; }

  /// Gives a rank to those that have none yet, the largest first.
  void place(std::span<const size_t> parameters);
  /// Overrides the ranks of these parameters, and spreads from now on.
  void assign(const std::map<size_t, int>& ranks);
  /// Gives all to rank 0, from now on.
  void gather();
  const std::map<size_t, int>& ranks() const { return ranks_; }
  int rank_of(size_t parameter) const { return ranks_.at(parameter); }

  /// Inside a collective call.
  void step(std::span<const size_t> parameters, double gradient_scale);
  /// Likewise. An optimizer may set its own rate, which only rank 0's has then done.
  void share_options();

 private:
  friend class Loan;

  Optimizer& optimizer_;
  zero::Shards& shards_;
  bool per_tensor_;
  bool spreads_;
  std::map<size_t, int> ranks_;
  std::vector<int64_t> load_;  ///< Elements, by rank.
};

/// Whole weights and gradients in full precision, on the ranks that step them.
class Loan {
 public:
  /// Inside a collective call. Only the parameters that are `used` get a gradient.
  Loan(const OpaqueStepper& stepper, std::span<const size_t> parameters,
       const std::vector<bool>& used, double gradient_scale);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan();

  /// Makes them the parameters' own values and gradients, until `take_back`.
  void lend();
  void take_back();
  /// Flat, and undefined for those that another rank steps. Not while they are lent.
  std::vector<at::Tensor>& weights() { return weights_; }
  /// Inside a collective call, after `take_back`. Gives the weights to the model on all ranks.
  void write_back();

 private:
  void restore_parameters();

  const OpaqueStepper& stepper_;
  zero::Shards& shards_;
  at::Device device_;
  std::vector<const zero::Parameter*> parameters_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> gradients_;
  std::vector<bool> written_;  ///< A frozen one is only read.
  int64_t bytes_ = 0;
  bool is_lent_ = false;
};

}  // namespace tessera::optim
