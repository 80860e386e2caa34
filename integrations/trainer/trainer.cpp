// The loop of a Trainer, and its evaluations.

#include "tessera/trainer.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "engine/trial.h"
#include "integrations/trainer/run.h"
#include "integrations/trainer/tally.h"
#include "integrations/trainer/wide_losses.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// Puts modules into evaluation mode, and each back into its own afterwards.
class EvaluationMode {
 public:
  explicit EvaluationMode(const std::vector<ModulePtr>& roots) {
    for (const ModulePtr& root : roots) {
      for (const auto& module : root->modules()) modes_.emplace_back(module, module->is_training());
    }
    for (const ModulePtr& root : roots) root->eval();
  }
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode() {
    // Parents come first, and pass their mode on.
    for (const auto& [module, training] : modes_) {
      if (module->is_training() != training) module->train(training);
    }
  }

 private:
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes_;
};

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

}  // namespace

bool Trainer::Run::train() {
  if (!sampler) throw UsageError("Trainer::train: there is no data; set TrainerOptions::training");
  if (writes()) lock.emplace(*folder);
  const auto unlock = c10::make_scope_exit([this] { lock.reset(); });
  // Another run may have come and gone while the model was being built.
  if (writes() && !begun && !arguments.resume) folder->require_no_checkpoint();
  begin();
  engine->zero_grad();  // An earlier call may have failed inside a step.
  sampler->seek(position);
  skip_short_end();
  tell(&TrainerCallback::on_train_begin);
  std::optional<trainer::JsonLines> file;
  if (writes()) {
    rewind_logs();
    folder->describe(engine->config(), arguments);
    trainer::JsonLines::cut(folder->metrics(), engine->global_steps());
    file.emplace(folder->metrics());
  }
  const bool evaluates = options.evaluation && !in_trial();
  auto previous_end = std::chrono::steady_clock::now();
  while (!finished() && !agree_to_stop()) {
    StepReport report = step();
    const auto end = std::chrono::steady_clock::now();
    report.step_seconds = std::chrono::duration<double>(end - previous_end).count();
    previous_end = end;
    if (file) file->write(report);
    for (const auto& [name, value] : report.metrics) engine->record("Train/" + name, value);
    tell(&TrainerCallback::on_step, report);
    const bool ends_epoch = position.epoch != report.epoch;
    if (ends_epoch) tell(&TrainerCallback::on_epoch_end, report.epoch);
    const bool by_epochs = !arguments.eval_every && arguments.epochs;
    if (evaluates && (by_epochs ? ends_epoch : is_due(arguments.eval_every, report.step))) {
      evaluate();
    }
    if (is_due(arguments.save_every, report.step)) save();
  }
  const bool whole = finished();
  // Before the last evaluation, which may be long, and again in case a stop comes during it.
  const auto save_if = [&](bool wanted) {
    if (wanted && folder && saved_step != engine->global_steps()) save();
  };
  save_if(!whole || arguments.save_every || options.save_at_end);
  if (whole && evaluates && evaluated_step != engine->global_steps()) {
    // A run that was resumed after its last step may have this line already.
    if (writes()) trainer::JsonLines::cut(folder->evaluations(), engine->global_steps() - 1);
    evaluate();
  }
  save_if(agree_to_stop());
  engine->wait_for_checkpoint();
  tell(&TrainerCallback::on_train_end);
  stop_wanted = false;
  return whole;
}

bool Trainer::Run::finished() const {
  return (arguments.steps && engine->global_steps() >= *arguments.steps) ||
         (arguments.epochs && position.epoch >= *arguments.epochs);
}

bool Trainer::Run::agree_to_stop() {
  bool wanted = false;
  sequencer().call({.name = "the start of a Trainer's step", .ballot = stop_wanted ? "stop" : ""},
                   [&](const zero::Ballots& all) { wanted = std::ranges::count(all, "stop") > 0; });
  return wanted;
}

StepReport Trainer::Run::step() {
  const std::vector<double> rates = engine->get_lr();
  const int64_t epoch = position.epoch;
  const int64_t accumulation = engine->gradient_accumulation_steps();
  const trainer::WideLosses wide_losses(engine->dtype());
  trainer::Tally tally;
  sampler->reset();
  for (int64_t taken = 1, last = accumulation; taken <= last; ++taken) {
    const Task::Indices indices = sampler->next(engine->train_micro_batch_size_per_gpu()).value();
    const int64_t samples = sampler->advance();
    if (sampler->position().epoch != epoch) {
      last = taken;
      engine->close_accumulation_window();
    }
    bool& runs_filler = WorldAccess::ranks(world).runs_filler;
    runs_filler = samples == 0;
    const auto end_filler = c10::make_scope_exit([&] { runs_filler = false; });
    const Score score = options.training->run(*engine, indices);
    engine->backward(score.loss, {.weight = tally.add(score, samples)});
    if (taken == last || settled.settings.batch.managed_accumulation) engine->step();
  }
  skip_short_end();
  trainer::Tally::Totals totals = tally.combine(world, "the end of a Trainer's step");
  return {.step = engine->global_steps(),
          .epoch = epoch,
          .applied = engine->was_step_applied(),
          .loss = totals.loss,
          .weight = totals.weight,
          .lr = rates.empty() ? 0 : rates.front(),
          .grad_norm = engine->get_global_grad_norm(),
          .peak_rss_bytes = totals.peak_rss_bytes,
          .metrics = std::move(totals.metrics)};
}

void Trainer::Run::skip_short_end() {
  position = sampler->position();
  const int64_t left = static_cast<int64_t>(options.training->size()) - position.samples;
  if (!arguments.drop_last || left >= engine->train_batch_size()) return;
  position = {position.epoch + 1, 0};
  sampler->seek(position);
}

Metrics Trainer::Run::score(const Task& task) {
  begin();
  std::vector<ModulePtr> roots = {model};
  for (const NamedModule& each : options.engine.modules) roots.push_back(each.module);
  const EvaluationMode mode(roots);
  const at::NoGradGuard no_grad;
  const trainer::WideLosses wide_losses(engine->dtype());
  DistributedSampler batches(task.size(), world, {.shuffle = false});
  const int64_t size = arguments.eval_batch_size.value_or(engine->train_micro_batch_size_per_gpu());
  trainer::Tally tally;
  while (const std::optional<Task::Indices> indices = batches.next(size)) {
    tally.add(task.run(*engine, *indices), batches.advance());
  }
  trainer::Tally::Totals totals =
      tally.combine(world, c10::str("the end of an evaluation of ", task.size(), " samples"));
  totals.metrics["loss"] = totals.loss;
  return totals.metrics;
}

Metrics Trainer::Run::evaluate() {
  if (!options.evaluation) {
    throw UsageError("Trainer::evaluate: there is no data; set TrainerOptions::evaluation");
  }
  Metrics metrics = score(*options.evaluation);
  evaluated_step = engine->global_steps();
  if (writes()) {
    // A Trainer that only evaluates may watch a run that goes on, so it only adds lines.
    if (sampler) rewind_logs();
    trainer::JsonLines(folder->evaluations()).write(evaluated_step, metrics);
  }
  for (const auto& [name, value] : metrics) engine->record("Eval/" + name, value);
  tell(&TrainerCallback::on_evaluation, metrics);
  return metrics;
}

Trainer::Trainer(const ModulePtr& model, const TrainerArguments& arguments, TrainerOptions options)
    : run_(std::make_unique<Run>(*this, model, arguments, std::move(options))) {}

Trainer::~Trainer() = default;

bool Trainer::train() {
  return run_->guard("Trainer::train", [&] { return run_->train(); });
}

Metrics Trainer::evaluate() {
  return run_->guard("Trainer::evaluate", [&] { return run_->evaluate(); });
}

Metrics Trainer::evaluate(const Task& task) {
  return run_->guard("Trainer::evaluate", [&] { return run_->score(task); });
}

std::filesystem::path Trainer::save() {
  return run_->guard("Trainer::save", [&] { return run_->save(); });
}

void Trainer::stop() noexcept { run_->stop_wanted = true; }

Engine& Trainer::engine() {
  if (!run_->engine) run_->sequencer().guard("Trainer::engine", [&] { run_->initialize(); });
  return *run_->engine;
}

const TrainerArguments& Trainer::arguments() const { return run_->arguments; }
int64_t Trainer::total_steps() const { return run_->settled.total_steps; }
const std::optional<LoadReport>& Trainer::resumed() const { return run_->resumed; }

}  // namespace tessera
