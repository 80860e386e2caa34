#include "engine/optim/closure_update.h"

#include <ATen/ops/equal.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <utility>

#include "engine/optim/ownership.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

/// One step, on any rank. See Note [Closures].
class ClosureUpdate {
 public:
  ClosureUpdate(Optimizers& optimizers, EngineOptimizer& taker,
                const std::function<Evaluation()>& evaluate)
      : optimizers_(optimizers),
        taker_(taker),
        evaluate_(evaluate),
        shards_(optimizers.shards()),
        order_(shards_.ranks().order()) {
    // LBFGS reads and writes even those that have no gradient.
    for (const zero::Parameter& each : shards_.parameters()) {
      if (optimizers.group_of(each.index) && (each.tensor.requires_grad() || taker.is_lbfgs())) {
        members_.push_back(each.index);
      }
    }
  }

  std::optional<std::string> run(const Evaluation& first) {
    latest_ = first;
    borrow();
    if (taker_.opaque()->runs_here()) {
      lead();
    } else {
      while (take_turn({})) continue;
    }
    if (!not_finite_) return latest_.overflow;
    return shards_.parameters()[*not_finite_].name;
  }

 private:
  /// What rank 0 tells the others.
  struct Turn {
    enum class Kind : int64_t { ends, evaluates, repeats };

    Kind kind = Kind::ends;
    int64_t not_finite = -1;  ///< A parameter, at the end.
  };

  static zero::Call call() { return {.name = "Engine::step with a closure"}; }

  struct Overflow {};

  /// The optimizer may have kept a weight's memory across its closure.
  void borrow() {
    const std::vector<at::Tensor> kept = loan_ ? loan_->weights() : std::vector<at::Tensor>();
    loan_.reset();
    order_.call(call(), [&] {
      loan_.emplace(*taker_.opaque(), members_, latest_.used,
                    latest_.grad_scale * taker_.gradient_factor());
      for (size_t i = 0; i < kept.size(); ++i) {
        if (kept[i].defined()) loan_->weights()[i] = kept[i].copy_(loan_->weights()[i]);
      }
    });
  }

  /// Does what rank 0 says, with its weights in the model. False at the end.
  bool take_turn(const Turn& own) {
    Turn turn;
    order_.call(
        call(), [&] { return own; },
        [&](const std::vector<Turn>& all) {
          turn = all[0];
          loan_->write_back();
          if (turn.kind == Turn::Kind::ends) finish(turn);
        });
    if (turn.kind == Turn::Kind::ends) return false;
    if (turn.kind == Turn::Kind::evaluates) latest_ = evaluate_();
    borrow();
    return true;
  }

  void finish(const Turn& turn) {
    taker_.opaque()->share_options();
    taker_.opaque_state().run([&] {
      for (const size_t index : members_) taker_.opaque_state().set_held(index, true);
    });
    if (turn.not_finite >= 0) not_finite_ = turn.not_finite;
    if (taker_.is_lbfgs() && (not_finite_ || latest_.overflow)) {
      // It builds its state in its first step, whatever it had when the engine got it.
      taker_.opaque_state().run([&] {
        taker_.object()->state().clear();
        for (const size_t index : members_) taker_.opaque_state().set_held(index, false);
      });
    } else if (not_finite_) {
      optimizers_.reset_state(members_);
    }
  }

  void lead() {
    Turn last;
    try {
      for (const at::Tensor& each : loan_->weights()) start_.push_back(each.clone());
      run_optimizer();
      if (!latest_.overflow) last.not_finite = first_not_finite();
      if (latest_.overflow || last.not_finite >= 0) loan_->weights() = start_;
    } catch (...) {
      loan_.reset();
      // Unless they have heard of it, the others are waiting for the next turn.
      if (!evaluating_) order_.call(call_that_fails(std::current_exception()), [] {});
      throw;
    }
    take_turn(last);
  }

  void run_optimizer() {
    loan_->lend();
    taker_.opaque_state().run([&] {
      try {
        taker_.object()->step([this] { return closure(); });
      } catch (const Overflow&) {
        return;  // `latest_` tells of it.
      }
    });
    loan_->take_back();
  }

  int64_t first_not_finite() {
    std::vector<at::Tensor> flags;
    for (const at::Tensor& each : loan_->weights()) flags.push_back(~each.isfinite().all());
    const at::Tensor places = flags.empty() ? at::Tensor() : at::stack(flags).cpu().nonzero();
    return places.numel() > 0 ? static_cast<int64_t>(members_[places[0].item<int64_t>()]) : -1;
  }

  static zero::Call call_that_fails(const std::exception_ptr& failure) {
    return {.name = call().name, .check = [failure] { std::rethrow_exception(failure); }};
  }

  at::Tensor closure() {
    loan_->take_back();
    // The engine has made the first evaluation already, unless the weights have moved since.
    const bool repeats =
        !std::exchange(has_asked_, true) && std::ranges::equal(loan_->weights(), start_, at::equal);
    evaluating_ = true;
    take_turn({repeats ? Turn::Kind::repeats : Turn::Kind::evaluates});
    evaluating_ = false;
    loan_->lend();
    if (latest_.overflow) throw Overflow();
    return at::scalar_tensor(taker_.gradient_factor() < 0 ? -latest_.loss : latest_.loss,
                             at::kDouble);
  }

  Optimizers& optimizers_;
  EngineOptimizer& taker_;
  const std::function<Evaluation()>& evaluate_;
  zero::Shards& shards_;
  zero::CollectiveOrder& order_;
  std::vector<size_t> members_;
  std::optional<Loan> loan_;
  Evaluation latest_;
  std::optional<size_t> not_finite_;
  // On rank 0.
  std::vector<at::Tensor> start_;
  bool has_asked_ = false;
  bool evaluating_ = false;
};

}  // namespace

EngineOptimizer* closure_taker(Optimizers& optimizers, bool has_closure) {
  std::deque<EngineOptimizer>& all = optimizers.all();
  const bool takes = all.size() == 1 && all[0].opaque() != nullptr && !all[0].opaque()->spreads();
  if (const auto lbfgs = std::ranges::find_if(all, &EngineOptimizer::is_lbfgs);
      lbfgs != all.end()) {
    const std::string subject = title(lbfgs->name()) + " is LBFGS, which ";
    if (!takes || lbfgs->object()->param_groups().size() != 1) {
      throw UsageError(subject + "searches in all its parameters at once; make it the engine's " +
                       "only optimizer, with one group and without tessera.per_tensor_optimizer");
    }
    if (!has_closure) {
      throw UsageError(subject + "evaluates the loss many times in a step; call " +
                       "engine.step(closure), with a closure that runs forward and backward");
    }
  }
  return takes && has_closure ? &all.front() : nullptr;
}

std::optional<std::string> update_with_closure(Optimizers& optimizers, EngineOptimizer& taker,
                                               const Evaluation& first,
                                               const std::function<Evaluation()>& evaluate) {
  return ClosureUpdate(optimizers, taker, evaluate).run(first);
}

}  // namespace tessera::optim
