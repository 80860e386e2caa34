#include "engine/step/train_step.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/optim/closure_update.h"
#include "engine/step/step_messages.h"
#include "tessera/error.h"
#include "zero/weight_edits.h"

namespace tessera {

TrainStep::TrainStep(const Parts& parts, LogSink log, Callbacks callbacks)
    : parts_(parts), log_(std::move(log)), callbacks_(std::move(callbacks)) {}

StepResult TrainStep::run() {
  parts_.calls.require_between_calls("Engine::step");
  Accumulator& accumulator = parts_.accumulator;
  if (accumulator.closing() && accumulator.empty()) {
    accumulator.reset();
    return StepResult::accumulating;
  }
  if (parts_.calls.in_closure() || !accumulator.at_boundary()) {
    parts_.calls.require_intact("Engine::step");
    require_backward();
    parts_.sharded.hooks().clear_placeholders();
    end_micro_step();
    counters_.last_applied = false;
    return StepResult::accumulating;
  }
  return run_boundary().applied ? StepResult::applied : StepResult::skipped;
}

TrainStep::StepOutcome TrainStep::run_boundary() {
  StepOutcome outcome;
  const auto before_the_exchange = [&] {
    reduce();
    optim::closure_taker(parts_.optimizers, /*has_closure=*/false);
    return summarize(norm());
  };
  const auto after_the_exchange = [&](const std::vector<RankSummary>& all) {
    require_agreement(all);
    outcome = decide(all);
    update(outcome);
  };
  parts_.timer.time(&monitor::PhaseTimes::step, [&] {
    parts_.calls.run(boundary_call(), before_the_exchange, after_the_exchange);
    parts_.calls.enter(EngineState::ready);
  });
  publish(outcome);
  return outcome;
}

// Backward has started a reduce-scatter for each unit as its gradients came.
void TrainStep::reduce() {
  parts_.sharded.wait();
  require_backward();
  parts_.accumulator.require_stored_gradients();
  parts_.sharded.hooks().clear_placeholders();
  parts_.optimizers.rescan();
}

std::function<optim::SquaredNorms()> TrainStep::norm() {
  const zero::Reducer& reducer = parts_.sharded.reducer();
  return parts_.optimizers.squared_norms([&](size_t index) { return reducer.has_sums(index); });
}

TrainStep::StepOutcome TrainStep::decide(const std::vector<RankSummary>& all) {
  const std::vector<zero::GradientUsage> usage = zero::of_each(all, &RankSummary::gradients);
  std::vector<optim::SquaredNorms> norms = zero::of_each(all, &RankSummary::norms);
  // Gradients are still held only where the window has ended before its time, or its last
  // micro-batch did not use a unit that an earlier one did. The norms then lack them.
  if (parts_.sharded.reducer().send_rest(usage)) {
    norms = parts_.sharded.order().all_gather("the gradient norm", norm()());
  }
  const std::optional<double> mean = parts_.accumulator.mean_factor();
  StepOutcome outcome{.used = zero::Reducer::used_by_any(usage),
                      .order = zero::Reducer::forward_order(usage),
                      .grad_scale = mean.value_or(0) / parts_.scaler.scale()};
  for (size_t index = 0; index < outcome.used.size(); ++index) {
    // As in LibTorch, a gradient counts even if its parameter has been frozen since.
    if (!parts_.optimizers.group_of(index)) outcome.used[index] = false;
  }
  outcome.overflow = parts_.optimizers.set_norms(norms, outcome.grad_scale);
  outcome.applied = mean && !outcome.overflow;
  for (const RankSummary& each : all) {
    outcome.loss.weighted += each.loss.weighted;
    outcome.loss.weight += each.loss.weight;
  }
  return outcome;
}

// The gradients are clipped as they are read. Each unit's new weights are all-gathered while the
// next unit is updated, maybe after this has returned. See Note [The overlapped update].
void TrainStep::update(const StepOutcome& outcome) {
  if (outcome.applied) callbacks_.before_update(outcome.order);
  parts_.calls.enter(EngineState::updating);
  if (outcome.applied) parts_.optimizers.update_opaque(outcome.used, outcome.grad_scale);
  update_fused(outcome);
}

void TrainStep::update_fused(const StepOutcome& outcome) {
  parts_.sharded.order().run_agreed("the update", [&] {
    parts_.model.statistics().average(parts_.sharded.ranks(), parts_.accumulator.contributed());
    if (!outcome.applied) return;
    parts_.optimizers.update_fused(outcome.used, outcome.grad_scale, counters_.global_steps,
                                   parts_.sharded.updater(), outcome.order);
  });
}

// Makes the outcome known to the counters, the loss scale, the schedules and the monitors. It runs
// the user's code, and needs no other rank.
void TrainStep::publish(const StepOutcome& outcome) {
  end_micro_step();
  const int64_t samples = parts_.accumulator.samples();
  ++counters_.global_steps;
  counters_.global_samples += samples;
  counters_.last_applied = outcome.applied;
  parts_.accumulator.reset();
  if (outcome.applied) {
    if (std::ranges::count(outcome.used, true) == 0) {
      log_(LogLevel::warning,
           c10::str("step ", counters_.global_steps,
                    ": no gradient has reached a parameter that trains, so nothing changed; "
                    "compute the loss with the model that this engine was given"));
    }
    parts_.scaler.after_applied_update();
    parts_.model.unfreeze_due(applied_updates());
    parts_.optimizers.advance_schedules();
  } else {
    parts_.scaler.after_skipped_update(counters_.global_steps, outcome.overflow);
  }
  callbacks_.on_boundary(metrics_of(outcome, samples));
}

zero::Call TrainStep::boundary_call() const {
  // A user's optimizer or a full disk may fail on one rank alone, and all learn of that in this
  // call. The fused update in memory leaves nothing to wait for, and an overlapped one has its own.
  const zero::Plan& plan = parts_.sharded.plan();
  const bool may_fail =
      parts_.optimizers.has_opaque() || (plan.uses_files() && !plan.overlaps_update);
  return {
      .name = "step",
      .detail = c10::str(" on micro-batches of total weight ", parts_.accumulator.total_weight()),
      .end = may_fail ? zero::Call::End::confirmed : zero::Call::End::unconfirmed};
}

TrainStep::RankSummary TrainStep::summarize(const std::function<optim::SquaredNorms()>& norms) {
  parts_.model.require_known_parameters();
  parts_.model.statistics().follow(parts_.model.tree());
  const optim::OptimizersDigest optimizers = parts_.optimizers.digest();
  const std::function<uint32_t()> weights_digest = parts_.sharded.replicas().start_digest();
  const std::function<void()> note_edits = zero::look_for_edits(parts_.sharded.shards());
  // The one time in a step that the host waits for the device. All that it reads is on its way.
  offload::Event::now(parts_.sharded.plan().device).wait();
  note_edits();
  return {.optimizers = optimizers,
          .weights_digest = weights_digest(),
          .statistics = parts_.model.statistics().sizes(),
          .gradients = parts_.sharded.reducer().usage(),
          .norms = norms(),
          .loss = parts_.accumulator.loss(),
          .save_has_ended = parts_.checkpointer.has_ended_save()};
}

void TrainStep::require_agreement(const std::vector<RankSummary>& all) {
  if (std::ranges::any_of(all, &RankSummary::save_has_ended)) {
    // Its failure stops this step on all ranks, also on one that has been told of it already.
    parts_.checkpointer.wait();
    parts_.sharded.order().barrier("the end of an asynchronous save");
  }
  parts_.optimizers.compare(zero::of_each(all, &RankSummary::optimizers));
  parts_.sharded.replicas().compare(zero::of_each(all, &RankSummary::weights_digest));
  if (const size_t odd = zero::first_different(zero::of_each(all, &RankSummary::statistics))) {
    throw PeerError(c10::str("ranks 0 and ", odd, " have running statistics of different sizes; ",
                             "change the model alike on every rank"));
  }
}

void TrainStep::require_backward() const {
  parts_.optimizers.require_any();
  // A window may be closed after its last micro-batch has had its step.
  if (!parts_.accumulator.awaits_step() && !parts_.accumulator.closing()) {
    throw UsageError(
        "Engine::step: there has been no backward since the last step; call "
        "engine.backward(loss) first, with {.weight = 0} for a batch to drop");
  }
  parts_.accumulator.require_complete_gradients();
  parts_.sharded.hooks().check_placeholders();
}

void TrainStep::end_micro_step() {
  if (!parts_.accumulator.awaits_step()) return;
  parts_.accumulator.end_micro_step();
  ++counters_.micro_steps;
}

monitor::StepMetrics TrainStep::metrics_of(const StepOutcome& outcome, int64_t samples) {
  monitor::StepMetrics metrics{.applied = outcome.applied,
                               .global_steps = counters_.global_steps,
                               .global_samples = counters_.global_samples,
                               .skipped_steps = parts_.scaler.skipped_steps(),
                               .samples = samples,
                               .loss_scale = parts_.scaler.scale(),
                               .times = parts_.timer.take()};
  if (outcome.loss.weight > 0) metrics.loss = outcome.loss.weighted / outcome.loss.weight;
  for (const optim::EngineOptimizer& each : parts_.optimizers.all()) {
    monitor::OptimizerMetrics& its =
        metrics.optimizers.emplace_back(monitor::OptimizerMetrics{each.name(), each.norm});
    for (const auto& group : each.object()->param_groups()) {
      its.rates.push_back(optim::rate_of(group.options()));
      its.momenta.push_back(optim::momentum_of(group.options()));
    }
  }
  return metrics;
}

void TrainStep::save(checkpoints::SavePlan& plan, const SaveOptions& /*options*/) {
  checkpoints::Json& saved = plan.common["counters"];
  saved["global_steps"] = counters_.global_steps;
  saved["global_samples"] = counters_.global_samples;
  saved["micro_steps"] = counters_.micro_steps;
  saved["last_applied"] = counters_.last_applied;
}

void TrainStep::plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                          const LoadOptions& options) {
  if (options.load_module_only) return;
  const checkpoints::Json& saved = reader.manifest().at("counters");
  plan.assign_later(counters_, {.global_steps = plan.count(saved, "global_steps"),
                                .global_samples = plan.count(saved, "global_samples"),
                                .micro_steps = plan.count(saved, "micro_steps"),
                                .last_applied = saved.at("last_applied")});
  plan.later([this] { parts_.model.unfreeze_due(applied_updates()); });
}

}  // namespace tessera
