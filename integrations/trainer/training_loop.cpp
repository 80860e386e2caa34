#include "integrations/trainer/training_loop.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "engine/world/world_access.h"
#include "integrations/trainer/loss_autocast.h"
#include "integrations/trainer/metric_accumulator.h"
#include "tessera/error.h"

namespace tessera::trainer {
namespace {

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

}  // namespace

TrainingLoop::TrainingLoop(const Collaborators& collaborators, Callbacks callbacks, Options options)
    : with_(collaborators), callbacks_(std::move(callbacks)), options_(options) {}

bool TrainingLoop::train() {
  if (!with_.data)
    throw UsageError("Trainer::train: there is no data; set TrainerOptions::training");
  const TrainerArguments& arguments = with_.arguments.effective();
  RunCheckpoints& checkpoints = with_.checkpoints;
  RunLogs& logs = with_.logs;

  logs.lock();
  const auto unlock = c10::make_scope_exit([&] { logs.unlock(); });
  // Another run may have come and gone while the model was being built.
  if (!checkpoints.is_ready() && !arguments.resume) logs.require_no_checkpoint();
  Engine& engine = checkpoints.ready_engine();
  engine.zero_grad();  // An earlier call may have failed inside a step.
  with_.data->rewind(engine.train_batch_size());
  callbacks_.on_train_begin();
  logs.take_over(checkpoints.resumed_step());
  std::optional<JsonLines> step_log = logs.open_steps(engine, arguments);

  const bool evaluates = with_.evaluation && options_.evaluate_in_training;
  const bool by_epochs = !arguments.eval_every && arguments.epochs;
  auto previous_end = std::chrono::steady_clock::now();
  while (!finished(engine) && !any_rank_stops()) {
    StepReport report = step(engine);
    const auto end = std::chrono::steady_clock::now();
    report.step_seconds = std::chrono::duration<double>(end - previous_end).count();
    previous_end = end;
    if (step_log) step_log->write(report);
    for (const auto& [name, value] : report.metrics) engine.record("Train/" + name, value);
    callbacks_.on_step(report);
    const bool ends_epoch = with_.data->epoch() != report.epoch;
    if (ends_epoch) callbacks_.on_epoch_end(report.epoch);
    if (evaluates && (by_epochs ? ends_epoch : is_due(arguments.eval_every, report.step))) {
      evaluate(Occasion::schedule);
    }
    // A resumed run must know that this one has lost its patience.
    const bool gives_up = with_.best.has_lost_patience() && !arguments.output.empty();
    if (gives_up || is_due(arguments.save_every, report.step)) checkpoints.save();
  }
  if (with_.best.has_lost_patience()) with_.log(LogLevel::info, with_.best.describe_stop());

  const bool completed = finished(engine);
  // Before the last evaluation, which may be long, and again in case a stop comes during it.
  if (!completed || arguments.save_every || options_.save_at_end) checkpoints.save_if_unsaved();
  if (completed && evaluates &&
      (with_.best.is_active() ? judged_step_ : evaluated_step_) != engine.global_steps()) {
    // A run that was resumed after its last step may have this line already.
    logs.drop_evaluations_from(engine.global_steps());
    evaluate(Occasion::end);
  }
  if (any_rank_stops()) checkpoints.save_if_unsaved();
  engine.wait_for_checkpoint();
  callbacks_.on_train_end();
  stop_requested_ = false;
  return completed;
}

StepReport TrainingLoop::step(Engine& engine) {
  TrainingData& data = *with_.data;
  const std::vector<double> rates = engine.get_lr();
  const int64_t epoch = data.epoch();
  const int64_t accumulation = engine.gradient_accumulation_steps();
  const bool managed = with_.arguments.resolved().settings.batch.managed_accumulation;
  const LossAutocast autocast(engine.dtype());
  MetricAccumulator accumulator;
  data.begin_step();
  const auto pause_fetching = c10::make_scope_exit([&] { data.pause_fetching(); });
  for (int64_t taken = 1, last = accumulation; taken <= last; ++taken) {
    const auto [batch, samples, ends_epoch] =
        data.next(engine.train_micro_batch_size_per_gpu(), engine.device());
    if (ends_epoch) {
      last = taken;
      engine.close_accumulation_window();
    }
    bool& runs_filler = WorldAccess::ranks(with_.world).runs_filler;
    runs_filler = samples == 0;
    const auto end_filler = c10::make_scope_exit([&] { runs_filler = false; });
    const Score score = batch(engine);
    engine.backward(score.loss, {.weight = accumulator.add(score, samples)});
    if (taken == last || managed) engine.step();
  }
  data.end_step(engine.train_batch_size());
  MetricAccumulator::Totals totals =
      accumulator.all_reduce(with_.world, "the end of a Trainer's step");
  return {.step = engine.global_steps(),
          .epoch = epoch,
          .applied = engine.was_step_applied(),
          .loss = totals.loss,
          .weight = totals.weight,
          .lr = rates.empty() ? 0 : rates.front(),
          .grad_norm = engine.get_global_grad_norm(),
          .peak_rss_bytes = totals.peak_rss_bytes,
          .metrics = std::move(totals.metrics)};
}

Metrics TrainingLoop::evaluate(Occasion occasion) {
  if (!with_.evaluation) {
    throw UsageError("Trainer::evaluate: there is no data; set TrainerOptions::evaluation");
  }
  Engine& engine = with_.checkpoints.ready_engine();
  Metrics metrics = with_.evaluator.evaluate(engine, *with_.evaluation);
  evaluated_step_ = engine.global_steps();
  // A Trainer that only evaluates may watch a run that goes on, so it only adds lines.
  if (with_.data) with_.logs.take_over(with_.checkpoints.resumed_step());
  with_.logs.write_evaluation(evaluated_step_, metrics);
  for (const auto& [name, value] : metrics) engine.record("Eval/" + name, value);
  if (occasion != Occasion::call) {
    with_.checkpoints.keep_if_best(metrics, occasion == Occasion::schedule);
    judged_step_ = evaluated_step_;
  }
  callbacks_.on_evaluation(metrics);
  return metrics;
}

bool TrainingLoop::finished(const Engine& engine) const {
  const TrainerArguments& arguments = with_.arguments.effective();
  return with_.best.has_lost_patience() ||
         (arguments.steps && engine.global_steps() >= *arguments.steps) ||
         (arguments.epochs && with_.data->epoch() >= *arguments.epochs);
}

bool TrainingLoop::any_rank_stops() const {
  bool stops = false;
  WorldAccess::ranks(with_.world)
      .order()
      .call(
          {.name = "the start of a Trainer's step", .end = zero::Call::End::unconfirmed},
          [this] { return static_cast<int>(stop_requested_.load()); },
          [&](const std::vector<int>& all) { stops = std::ranges::max(all) > 0; });
  return stops;
}

}  // namespace tessera::trainer
