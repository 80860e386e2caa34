// Puts a Trainer's parts together. The loop is in training_loop.cpp.

#include "tessera/trainer.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "engine/checkpoint/shared_folder.h"
#include "engine/monitor/trial.h"
#include "engine/world/default_log.h"
#include "engine/world/world_access.h"
#include "integrations/trainer/determinism.h"
#include "integrations/trainer/evaluator.h"
#include "integrations/trainer/lazy_engine.h"
#include "integrations/trainer/run_arguments.h"
#include "integrations/trainer/run_checkpoints.h"
#include "integrations/trainer/run_folder.h"
#include "integrations/trainer/run_logs.h"
#include "integrations/trainer/training_data.h"
#include "integrations/trainer/training_loop.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// A trial of `tessera tune` must leave the user's files alone, and needs only a few steps' time.
TrainerArguments for_trial(TrainerArguments arguments) {
  arguments.output.clear();
  arguments.save_every.reset();
  arguments.best_metric.reset();
  arguments.patience.reset();
  arguments.resume = false;
  return arguments;
}

/// Ranks that differ in any of this would quietly take the wrong samples, or part ways later.
std::string describe_data(const TrainerArguments& arguments, const TrainerOptions& options) {
  const auto size = [](const std::optional<Task>& task) { return task ? task->size() : 0; };
  return c10::str(
      size(options.training), " training samples, ", size(options.evaluation),
      " evaluation samples",
      arguments.eval_batch_size ? c10::str(" in batches of ", *arguments.eval_batch_size) : "",
      ", seed ", arguments.seed, arguments.shuffle ? "" : ", no shuffling",
      arguments.drop_last ? ", --drop-last" : "",
      options.training && !arguments.output.empty() ? ", an output folder" : "");
}

void require_same_data(const std::vector<std::string>& all) {
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    throw PeerError(c10::str(
        "rank 0 has ", all[0], " and rank ", rank, " has ", all[rank],
        "; give every rank the whole of the data and the same arguments, and it takes its share"));
  }
}

/// The parts whose construction can refuse what the user gave.
struct RunInputs {
  std::optional<trainer::TrainingData> data;
  std::optional<trainer::RunFolder> folder;
  trainer::RunArguments arguments;
  trainer::BestResult best;
};

RunInputs open_inputs(const TrainerArguments& given, const TrainerOptions& options,
                      const World& world, const LogSink& log) {
  if (given.eval_every && !options.evaluation) {
    throw UsageError("--eval-every has no data to evaluate on; give some, or leave it out");
  }
  if (options.evaluation && options.evaluation->size() == 0) {
    throw UsageError("the data to evaluate on has no samples; give some, or leave it out");
  }
  std::optional<trainer::TrainingData> data;
  if (options.training) data.emplace(*options.training, world, given);
  std::optional<trainer::RunFolder> folder;
  if (!given.output.empty()) folder.emplace(given.output, given.resume);
  const auto saved = folder ? trainer::SavedRun::peek(*folder) : std::nullopt;
  const size_t samples = options.training ? options.training->size() : 0;
  trainer::RunArguments arguments(given, samples, world.size(), saved, log);
  trainer::BestResult best;
  if (data) {
    best = {arguments.effective(), options.evaluation ? options.evaluation->size() : 0,
            folder ? &*folder : nullptr};
  }
  if (folder && world.rank() == 0) folder->create();
  return {.data = std::move(data),
          .folder = std::move(folder),
          .arguments = std::move(arguments),
          .best = std::move(best)};
}

/// Collective. Throws on every rank if one refuses its inputs, or if their data differs.
RunInputs agree_on_inputs(const TrainerArguments& given, const TrainerOptions& options,
                          const World& world, const LogSink& log) {
  zero::Ranks& ranks = WorldAccess::ranks(world);
  std::optional<RunInputs> inputs;
  const auto open = [&] { inputs.emplace(open_inputs(given, options, world, log)); };
  const auto describe = [&] { return describe_data(given, options); };
  ranks.order().call({.name = "Trainer", .check = open}, describe, require_same_data);
  if (inputs->folder && inputs->data)
    checkpoints::require_shared(ranks, inputs->folder->checkpoints());
  return std::move(*inputs);
}

template <class T>
T* pointer_to(std::optional<T>& value) {
  return value ? &*value : nullptr;
}

}  // namespace

/// Owns the parts, each after those that it refers to. A nested class would be exported with
/// `Trainer`.
struct [[gnu::visibility("hidden")]] Trainer::Run {
  Run(Trainer & owner, ModulePtr its_model, const TrainerArguments& given,
      TrainerOptions its_options)
      : model(std::move(its_model)),
        options(std::move(its_options)),
        world(options.engine.world ? *options.engine.world : World::from_environment()),
        log(options.engine.log ? options.engine.log : standard_error_of(world.rank())),
        inputs(agree_on_inputs(is_trial ? for_trial(given) : given, options, world, log)),
        logs(world.rank() == 0 ? pointer_to(inputs.folder) : nullptr, log),
        engine(
            model, options.engine, inputs.arguments,
            {.optimizer = [&owner] { return owner.create_optimizer(); },
             .scheduler = [&owner](auto& optimizer) { return owner.create_scheduler(optimizer); }},
            log),
        checkpoints({.engine = engine,
                     .arguments = inputs.arguments,
                     .folder = pointer_to(inputs.folder),
                     .data = pointer_to(inputs.data),
                     .best = inputs.best,
                     .client_state = options.client_state,
                     .excludes_frozen = options.exclude_frozen_parameters,
                     .log = log,
                     .on_save = for_each_callback(owner, &TrainerCallback::on_save)}),
        evaluator(model, options.engine.modules, world, given.eval_batch_size),
        loop({.world = world,
              .arguments = inputs.arguments,
              .data = pointer_to(inputs.data),
              .evaluation = pointer_to(options.evaluation),
              .evaluator = evaluator,
              .checkpoints = checkpoints,
              .best = inputs.best,
              .logs = logs,
              .log = log},
             {.on_train_begin = for_each_callback(owner, &TrainerCallback::on_train_begin),
              .on_step = for_each_callback(owner, &TrainerCallback::on_step),
              .on_epoch_end = for_each_callback(owner, &TrainerCallback::on_epoch_end),
              .on_evaluation = for_each_callback(owner, &TrainerCallback::on_evaluation),
              .on_train_end = for_each_callback(owner, &TrainerCallback::on_train_end)},
             {.save_at_end = options.save_at_end, .evaluate_in_training = !is_trial}) {
    options.engine.world = world;
  }

  template <class... Values>
  std::function<void(Values...)> for_each_callback(
      Trainer & owner, void(TrainerCallback::*method)(Trainer&, Values...)) const {
    return [&owner, method, &callbacks = options.callbacks](Values... values) {
      for (const auto& callback : callbacks) (*callback.*method)(owner, values...);
    };
  }

  /// If `work` throws on one rank, the others throw `PeerError`.
  void guard(const char* name, const std::function<void()>& work) const {
    WorldAccess::ranks(world).order().guard(name, work);
  }

  /// Returns what `work` returns, under `guard` and with the kernels that the arguments ask for.
  template <class Work>
  auto execute(const char* name, const Work& work) const {
    std::optional<trainer::Determinism> determinism;
    if (inputs.arguments.effective().deterministic) determinism.emplace();
    decltype(work()) result = {};
    guard(name, [&] { result = work(); });
    return result;
  }

  const bool is_trial = in_trial();
  ModulePtr model;
  TrainerOptions options;
  World world;
  LogSink log;
  RunInputs inputs;
  trainer::RunLogs logs;
  trainer::LazyEngine engine;
  trainer::RunCheckpoints checkpoints;
  trainer::Evaluator evaluator;
  trainer::TrainingLoop loop;
};

Trainer::Trainer(const ModulePtr& model, const TrainerArguments& arguments, TrainerOptions options)
    : run_(std::make_unique<Run>(*this, model, arguments, std::move(options))) {}

Trainer::~Trainer() = default;

bool Trainer::train() {
  return run_->execute("Trainer::train", [&] { return run_->loop.train(); });
}

Metrics Trainer::evaluate() {
  return run_->execute("Trainer::evaluate", [&] { return run_->loop.evaluate(); });
}

Metrics Trainer::evaluate(const Task& task) {
  return run_->execute("Trainer::evaluate", [&] {
    return run_->evaluator.evaluate(run_->checkpoints.ready_engine(), task);
  });
}

std::filesystem::path Trainer::save() {
  return run_->execute("Trainer::save", [&] {
    return run_->is_trial ? std::filesystem::path() : run_->checkpoints.save();
  });
}

const std::optional<BestCheckpoint>& Trainer::best() const { return run_->inputs.best.best(); }

void Trainer::load_best() {
  run_->guard("Trainer::load_best", [&] { run_->checkpoints.load_best(); });
}

void Trainer::stop() noexcept { run_->loop.stop(); }

Engine& Trainer::engine() {
  if (!run_->engine.get()) run_->guard("Trainer::engine", [&] { run_->engine.initialize(); });
  return *run_->engine.get();
}

const TrainerArguments& Trainer::arguments() const { return run_->inputs.arguments.effective(); }
int64_t Trainer::total_steps() const { return run_->inputs.arguments.resolved().total_steps; }
const std::optional<LoadReport>& Trainer::resumed() const { return run_->checkpoints.resumed(); }

OptimizerSource Trainer::create_optimizer() { return {}; }

SchedulerSource Trainer::create_scheduler(torch::optim::Optimizer& /*optimizer*/) {
  const auto warmup = static_cast<double>(arguments().warmup_steps.value_or(0));
  if (warmup == 0) return {};
  return ScheduleFunction(
      [warmup](int64_t update) { return std::min(1.0, static_cast<double>(update + 1) / warmup); });
}

}  // namespace tessera
