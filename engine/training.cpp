// The three calls of the training loop.

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/core.h"
#include "engine/modules/autocast.h"
#include "engine/planning.h"
#include "engine/world_access.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera {
namespace {

/// The caller's own, or else the config's.
std::optional<at::ScalarType> autocast_dtype(const EngineCore& core, at::DeviceType device) {
  if (at::autocast::is_autocast_enabled(device)) return at::autocast::get_autocast_dtype(device);
  if (const auto given = core.settings().precision.autocast) return scalar_type(*given);
  return {};
}

void run_model(EngineCore& core, const std::function<void()>& fn) {
  const zero::Plan& plan = core.shards->plan();
  const c10::DeviceGuard on_device(plan.device);
  if (core.forwards == 0) {
    const bool trains = at::GradMode::is_enabled() || core.model->is_training();
    trains ? core.statistics->begin_batch() : core.statistics->mend();
  }
  const offload::Recycler::Pass recycled(core.recycler.get());
  // At stage 3 the cache would keep every weight's copy, even in evaluation.
  const AutocastScope precision(
      plan.device.type(), autocast_dtype(core, plan.device.type()),
      at::autocast::is_autocast_cache_enabled() && !plan.shards_weights());
  ++core.forwards;
  const World* outer = std::exchange(WorldAccess::in_forward(), &core.world);
  const auto leave = c10::make_scope_exit([&] {
    --core.forwards;
    WorldAccess::in_forward() = outer;
  });
  if (!plan.shards_weights()) {
    // A registered state may run the model while it is being loaded.
    if (!core.sequencer().in_call()) core.require_unbroken("Engine::forward");
    core.adopt_moved();
    return timed(core.store->options().spans, offload::Lane::compute, "forward", {}, 0, fn);
  }
  // Evaluation often takes another way through the model, so it learns a script of its own.
  core.call({.name = "forward", .variant = at::GradMode::is_enabled() ? 1 : 0},
            [&](const zero::Ballots& /*ballots*/) {
              zero::Gatherer::run(core.ranks, zero::Gatherer::Pass::forward, fn);
            });
}

void require_optimizer(EngineCore& core) {
  if (core.optimizers->all().empty()) core.optimizers->named("");  // Throws.
}

void check_backward(EngineCore& core, const at::Tensor& loss, std::optional<double> weight) {
  core.optimizers->rescan();
  require_optimizer(core);
  for (const zero::Parameter& each : core.shards->parameters()) {
    if (core.trained_at_first[each.index] || !each.tensor.requires_grad() ||
        core.optimizers->seat(each.index))
      continue;
    throw UsageError(
        "\"" + each.name +
        "\" was unfrozen but is in no optimizer; give it to one with Engine::add_parameter_group");
  }
  core.hooks->check_covers();
  if (weight && !(std::isfinite(*weight) && *weight >= 0)) {
    throw UsageError(c10::str("Engine::backward: the weight is ", *weight,
                              "; pass what the loss is a mean over, or 0 to drop it"));
  }
  if (weight == 0) return;
  if (!loss.defined() || loss.numel() != 1) {
    throw UsageError(c10::str("Engine::backward: the loss must be one number, and is ",
                              loss.defined() ? c10::str("of shape ", loss.sizes()) : "undefined",
                              "; take its mean"));
  }
  if (!loss.requires_grad()) {
    throw UsageError(
        "Engine::backward: the loss does not depend on anything that trains; compute it with "
        "gradients enabled and some parameter unfrozen, or drop it with {.weight = 0}");
  }
}

void run_autograd(EngineCore& core, const at::Tensor& loss, bool retain_graph) {
  // A dropped micro-batch runs too if it can, since its graph may hold collectives.
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) return;
  const double scale = core.scaler->state.scale;
  const offload::Recycler::Pass recycled(core.recycler.get());
  const at::AutoGradMode with_grad(true);
  const at::Tensor scaled = scale == 1 ? loss : loss.to(at::kFloat) * scale;
  zero::Gatherer::run(core.ranks, zero::Gatherer::Pass::backward,
                      [&] { core.hooks->backward(scaled, retain_graph); });
}

/// What one boundary came to.
struct Verdict {
  bool applied = false;
  bool reached = false;                 ///< Some parameter that trains has a gradient.
  std::optional<std::string> overflow;  ///< A parameter whose gradient is not finite.
  LossSum loss = {};
};

bool save_has_ended(const EngineCore& core) {
  return core.saving.valid() &&
         core.saving.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

Verdict run_update(EngineCore& core) {
  optim::Optimizers& optimizers = *core.optimizers;
  core.require_known_parameters();
  zero::Ballots stances = core.sequencer().meet(
      c10::str("an update on micro-batches of total weight ", core.window->progress.total),
      zero::pack(optimizers.ballot(), core.reducer->ballot(), core.reporter.loss(),
                 save_has_ended(core), core.replicas->ballot()));
  zero::Ballots arrivals(stances.size());
  zero::Ballots weights(stances.size());
  LossSum loss;
  for (size_t rank = 0; rank < stances.size(); ++rank) {
    LossSum theirs;
    bool saved = false;
    zero::unpack(std::string(stances[rank]), stances[rank], arrivals[rank], theirs, saved,
                 weights[rank]);
    if (saved) core.finish_saving();  // So that all ranks throw its failure in the same step.
    loss.weighted += theirs.weighted;
    loss.weight += theirs.weight;
  }
  optimizers.compare(stances);
  core.replicas->compare(weights);

  core.broken =
      "an earlier step failed part of the way, so the weights may be half updated; start "
      "again from a checkpoint";
  std::vector<bool> used = core.reducer->complete(arrivals);
  for (const zero::Parameter& each : core.shards->parameters()) {
    // As in LibTorch, a gradient counts even if its parameter has been frozen since.
    if (!optimizers.seat(each.index)) used[each.index] = false;
  }
  const std::optional<double> mean = core.window->mean_factor();
  const double scale = mean.value_or(0) / core.scaler->state.scale;
  Verdict verdict{.reached = std::ranges::count(used, true) > 0,
                  .overflow = optimizers.measure(used, scale),
                  .loss = loss};
  verdict.applied = mean && !verdict.overflow;
  if (verdict.applied) optimizers.update(used, scale);
  core.statistics->follow(core.module_tree());
  core.statistics->average(core.ranks, core.contributed);
  return verdict;
}

void count_overflow(EngineCore& core, const std::string& parameter) {
  const double before = core.scaler->state.scale;
  const bool can_go_on = core.scaler->after_overflow();
  const double after = core.scaler->state.scale;
  const int64_t in_a_row = ++core.counters.skipped_in_a_row;
  const std::string cause = c10::str("step ", core.counters.global_steps, ": the gradient of \"",
                                     parameter, "\" is not finite");
  if (!can_go_on || in_a_row >= core.settings().precision.max_skipped_steps) {
    throw DivergenceError(c10::str(
        cause,
        can_go_on ? c10::str(", and ", in_a_row, " updates in a row were skipped, which is ",
                             "tessera.max_skipped_steps")
                  : c10::str(" even at the least loss scale, ", after),
        "; check the data and the loss, lower the rate, or train in a wider dtype"));
  }
  core.log(core.settings().precision.loss_scale.dynamic ? LogLevel::notice : LogLevel::warning,
           cause + ", so the update is skipped" +
               (after != before ? c10::str(" and the loss scale falls to ", after) : ""));
}

void warn_of_idle_update(EngineCore& core) {
  core.log(LogLevel::warning,
           c10::str("step ", core.counters.global_steps,
                    ": no gradient has reached a parameter that trains, so nothing changed; "
                    "compute the loss with the model that this engine was given"));
}

StepResult close_window(EngineCore& core, const Verdict& verdict) {
  Counters& counters = core.counters;
  ++counters.global_steps;
  const int64_t samples = core.window->samples();
  counters.global_samples += samples;
  counters.last_applied = verdict.applied;
  core.drop_gradients();
  if (core.trace) core.trace->add(core.store->ledger().report());
  if (verdict.applied) {
    if (!verdict.reached) warn_of_idle_update(core);
    counters.skipped_in_a_row = 0;
    core.scaler->after_clean_update();
    core.freezer->thaw(counters.applied());
    core.optimizers->advance_schedules();
  } else {
    ++counters.skipped_steps;
    if (verdict.overflow) count_overflow(core, *verdict.overflow);
  }
  if (core.trace) core.trace->flush();
  core.reporter.after_update(verdict.loss, samples);
  return verdict.applied ? StepResult::applied : StepResult::skipped;
}

void end_micro_step(EngineCore& core) {
  if (!core.window->awaits_step()) return;
  core.window->end_micro_step();
  ++core.counters.micro_steps;
}

}  // namespace

at::Tensor Engine::to_device(const at::Tensor& input) const {
  if (!input.defined()) return input;
  core().reporter.note_input(input);
  const bool casts = core().settings().precision.cast_inputs && input.is_floating_point();
  return input.to(device(), casts ? dtype() : input.scalar_type());
}

void Engine::run_forward(const std::function<void()>& fn) {
  // Evaluation is no part of a step.
  if (!at::GradMode::is_enabled()) return run_model(core(), fn);
  core().reporter.time(Reporter::Phase::forward, [&] { run_model(core(), fn); });
}

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::backward");
  Window& window = *engine.window;
  if (window.empty()) {
    engine.holds =
        !engine.shards->plan().shards_gradients() && world_size() > 1 && !window.at_boundary();
  }
  const bool sends = !engine.holds || window.at_boundary();
  const Weight own = window.weigh(options.weight);
  const auto settle = c10::make_scope_exit([&] {
    engine.reducer->settle();
    engine.ranks.loss_weight = 1;
  });
  const auto body = [&](const zero::Ballots& ballots) {
    std::vector<Weight> weights(ballots.size());
    for (size_t i = 0; i < ballots.size(); ++i) zero::unpack(ballots[i], weights[i]);
    // Before anything can throw, since a rank that fails still serves the script of this call.
    engine.reducer->begin({window.add(weights, rank()), engine.holds, sends});
    engine.window_spoilt = true;
    engine.contributed |= own.factor > 0;
    engine.ranks.loss_weight = own.factor;
    engine.reporter.time(Reporter::Phase::autograd,
                         [&] { run_autograd(engine, loss, options.retain_graph); });
    engine.reducer->end();
    engine.statistics->end_batch(/*dropped=*/own.factor == 0);
  };
  // Ranks that disagree on the window are in different calls, which is an error on all.
  const char* name = !engine.holds ? "backward"
                     : sends       ? "backward at the end of a window"
                                   : "backward inside a window";
  const auto check = [&] {
    engine.require_sound_window();
    check_backward(engine, loss, options.weight);
  };
  engine.reporter.time(Reporter::Phase::backward, [&] {
    engine.call({.name = name, .ballot = zero::pack(own), .check = check}, body);
  });
  engine.reporter.note_loss(loss, own);
  engine.window_spoilt = false;
}

StepResult Engine::step() {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::step");
  Window& window = *engine.window;
  // A window may be closed after its last micro-batch has had its step.
  const bool closes_late = window.closing() && !window.awaits_step();
  if (closes_late && window.empty()) {
    engine.drop_gradients();
    return StepResult::accumulating;
  }
  const auto check = [&] {
    require_optimizer(engine);
    if (!window.awaits_step() && !closes_late) {
      throw UsageError(
          "Engine::step: there has been no backward since the last step; call "
          "engine.backward(loss) first, with {.weight = 0} for a batch to drop");
    }
    engine.require_sound_window();
    engine.hooks->check_covers();
    engine.hooks->uncover();
  };
  if (!window.at_boundary()) {
    engine.require_unbroken("Engine::step");
    check();
    end_micro_step(engine);
    engine.counters.last_applied = false;
    return StepResult::accumulating;
  }
  Verdict verdict;
  const auto update = [&] {
    check();
    verdict = run_update(engine);
  };
  engine.reporter.time(Reporter::Phase::step, [&] { engine.call_on_shards("step", update); });
  engine.broken.clear();
  end_micro_step(engine);
  return close_window(engine, verdict);
}

void Engine::zero_grad() {
  core().require_between_calls("Engine::zero_grad");
  core().drop_gradients();
  core().statistics->mend();
}

}  // namespace tessera
