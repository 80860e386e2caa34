#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/optim/optimizers.h"

// Note [Closures]
// An optimizer such as LBFGS asks for the loss and the gradient at weights of its own choice, many
// times in a step. Rank 0 runs it, on whole tensors. Whenever it calls its closure, rank 0 sends
// the weights out, all ranks run the user's closure on their own data, and the mean loss and
// gradient come back. The other ranks do nothing but wait to hear whether another evaluation
// follows. So no two ranks can ever take different turns in a line search.
namespace tessera::optim {

/// The loss of all ranks at the present weights. Its gradients are in the shards.
struct Evaluation {
  double loss = 0;
  std::vector<bool> used = {};  ///< By parameter.
  double grad_scale = 0;        ///< Turns the summed gradients into their unscaled mean.
  std::optional<std::string> overflow = {};  ///< A parameter, if the loss scale is too high for it.
};

/// The optimizer that gets a closure, or null: the engine's only one, if rank 0 runs it whole.
/// Throws `UsageError` if there is an LBFGS that could not step, with a closure or without.
EngineOptimizer* closure_taker(Optimizers& optimizers, bool has_closure);

/// Collective, between calls. Runs the `step(closure)` of `taker`, starting from `first`. If an
/// evaluation overflows, or a weight ends up not finite, it returns that parameter's name, with the
/// weights as they were. In the second case, and for LBFGS, the optimizer's state is reset.
std::optional<std::string> update_with_closure(Optimizers& optimizers, EngineOptimizer& taker,
                                               const Evaluation& first,
                                               const std::function<Evaluation()>& evaluate);

}  // namespace tessera::optim
