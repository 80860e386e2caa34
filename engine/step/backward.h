#pragma once

#include <optional>

#include "engine/optim/optimizers.h"
#include "engine/step/accumulator.h"
#include "engine/step/call_runner.h"
#include "engine/step/phase_timer.h"

namespace tessera {

/// `Engine::backward`: scales the loss and runs autograd, whose gradients are reduce-scattered as
/// they arrive.
class Backward {
 public:
  Backward(CallRunner& calls, Model& model, zero::ShardedModel& sharded,
           optim::Optimizers& optimizers, Accumulator& accumulator, const GradScaler& scaler,
           PhaseTimer& timer)
      : calls_(calls),
        model_(model),
        sharded_(sharded),
        optimizers_(optimizers),
        accumulator_(accumulator),
        scaler_(scaler),
        timer_(timer) {}

  /// Collective.
  void run(const at::Tensor& loss, const BackwardOptions& options);

 private:
  void check(const at::Tensor& loss, std::optional<double> weight);
  void run_autograd(const at::Tensor& loss, bool retain_graph);

  CallRunner& calls_;
  Model& model_;
  zero::ShardedModel& sharded_;
  optim::Optimizers& optimizers_;
  Accumulator& accumulator_;
  const GradScaler& scaler_;
  PhaseTimer& timer_;
};

}  // namespace tessera
