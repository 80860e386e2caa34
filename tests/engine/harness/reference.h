#pragma once

#include "tests/engine/harness/modes.h"
#include "tests/engine/harness/nets.h"

namespace tessera::testing {

using OptimizerPtr = std::shared_ptr<torch::optim::Optimizer>;
using Groups = std::vector<torch::optim::OptimizerParamGroup>;

/// What `Mode::config` configures.
torch::optim::AdamWOptions gentle_adamw();

/// The oracle: plain one-process LibTorch on the global batch of all ranks.
class Reference {
 public:
  /// Without `optimizer`, gentle AdamW over all parameters.
  explicit Reference(std::shared_ptr<Net> net, int accumulation = 1, OptimizerPtr optimizer = {});

  /// Mixed precision: `copy` computes in `dtype`, and gradients are summed in fp32.
  void compute_with(std::shared_ptr<Net> copy, at::ScalarType dtype, double loss_scale);

  /// Leaves the mean gradient of that step on the model.
  void accumulate(int64_t step);
  /// Returns the gradient norm of each update.
  std::vector<double> train(int64_t steps);

  std::shared_ptr<Net> model;
  OptimizerPtr optimizer;
  double clipping = 0;
  std::function<void()> after_update;
  int64_t next_step = 0;

 private:
  int accumulation_;
  std::shared_ptr<Net> copy_;
  at::ScalarType dtype_ = at::kFloat;
  double loss_scale_ = 1;
};

/// This rank's next micro-batch.
Batch next_batch(const Engine& engine);
/// `forward` and `backward` on it.
void run_batch(Engine& engine, Net& model);
/// The usual loop, for that many more updates. Returns the gradient norm of each.
std::vector<double> train(Engine& engine, Net& model, int64_t steps);

::testing::AssertionResult near(const at::Tensor& actual, const at::Tensor& expected,
                                double tolerance = 1e-5);
/// Compares every parameter of `expected`, under `prefix`.
::testing::AssertionResult same_weights(const StateDict& actual, const torch::nn::Module& expected,
                                        double tolerance = 1e-5, const std::string& prefix = "");
::testing::AssertionResult identical(const StateDict& actual, const StateDict& expected);

/// Trains both, and expects the same weights, and the same norms relative to their size.
void expect_parity(Engine& engine, Net& model, Reference& reference, int64_t steps,
                   double tolerance = 1e-5);

}  // namespace tessera::testing
