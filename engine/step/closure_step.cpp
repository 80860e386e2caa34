// `Engine::step` with a closure. See Note [Closures].

#include <c10/util/ScopeExit.h>

#include "engine/optim/closure_update.h"
#include "engine/step/step_messages.h"
#include "tessera/error.h"

namespace tessera {

double TrainStep::run(const std::function<void()>& closure) {
  parts_.calls.require_between_steps("Engine::step");
  if (!parts_.accumulator.empty()) {
    throw UsageError(
        "Engine::step: the closure computes all gradients of an update; call backward only inside "
        "it");
  }
  optim::EngineOptimizer* taker = optim::closure_taker(parts_.optimizers, /*has_closure=*/true);
  // A closure that fails leaves no gradients behind.
  const auto end_window = c10::make_scope_exit([&] { parts_.accumulator.discard(); });
  run_window(closure);
  if (taker == nullptr) return parts_.accumulator.mean_of(run_boundary().loss);
  StepOutcome outcome = evaluate(/*is_first=*/true);
  if (outcome.applied) update_with(*taker, closure, outcome);
  parts_.calls.run(boundary_call(), [&] { update_fused(outcome); });
  publish(outcome);
  return parts_.accumulator.mean_of(outcome.loss);
}

void TrainStep::run_window(const std::function<void()>& closure) {
  parts_.accumulator.reset();
  parts_.calls.set_in_closure(true);
  parts_.accumulator.keep_losses_anyway(true);
  const auto leave = c10::make_scope_exit([&] {
    parts_.calls.set_in_closure(false);
    parts_.accumulator.keep_losses_anyway(false);
  });
  parts_.sharded.order().guard("the closure of Engine::step", [&] {
    closure();
    if (!parts_.accumulator.empty()) return;
    throw UsageError(
        "Engine::step: the closure has computed no gradient; call engine.backward(loss) in it");
  });
  end_micro_step();
  parts_.accumulator.close();
}

// In the middle of its step, the optimizer's state and options need not be the same on all ranks.
TrainStep::StepOutcome TrainStep::evaluate(bool is_first) {
  StepOutcome outcome;
  const auto before_the_exchange = [&] {
    reduce();
    return summarize(norm());
  };
  parts_.calls.run(boundary_call(), before_the_exchange, [&](const std::vector<RankSummary>& all) {
    if (is_first) require_agreement(all);
    outcome = decide(all);
    if (is_first && outcome.applied) callbacks_.before_update(outcome.order);
  });
  return outcome;
}

void TrainStep::update_with(optim::EngineOptimizer& taker, const std::function<void()>& closure,
                            StepOutcome& outcome) {
  const auto evaluation_of = [&](const StepOutcome& each) {
    return optim::Evaluation{parts_.accumulator.mean_of(each.loss), each.used, each.grad_scale,
                             parts_.scaler.scale() != 1 ? each.overflow : std::nullopt};
  };
  // The counters and the metrics are those of the first evaluation.
  const auto restore = c10::make_scope_exit([&, counters = counters_, norm = taker.norm] {
    counters_ = counters;
    taker.norm = norm;
  });
  const auto again = [&, with_grad = at::GradMode::is_enabled()] {
    const at::AutoGradMode as_the_caller_had_it(with_grad);
    run_window(closure);
    return evaluation_of(evaluate(/*is_first=*/false));
  };
  try {
    outcome.overflow =
        optim::update_with_closure(parts_.optimizers, taker, evaluation_of(outcome), again);
  } catch (...) {
    parts_.calls.enter(EngineState::updating);
    throw;
  }
  outcome.applied = !outcome.overflow;
}

}  // namespace tessera
