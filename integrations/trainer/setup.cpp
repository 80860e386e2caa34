// From a Trainer's arguments to its engine.

#include <algorithm>
#include <string>
#include <utility>

#include "engine/checkpoint/shared_folder.h"
#include "engine/default_log.h"
#include "engine/trial.h"
#include "integrations/trainer/run.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// A trial of `tessera tune` must leave the user's files alone, and needs only a few steps' time.
TrainerArguments as_run_here(TrainerArguments arguments) {
  if (!in_trial()) return arguments;
  arguments.output.clear();
  arguments.save_every.reset();
  arguments.resume = false;
  return arguments;
}

/// For an `OptimizerSource` or a `SchedulerSource`.
bool is_empty(const auto& source) { return source.index() == 0; }

/// Ranks that differ in any of this would quietly take the wrong samples, or part ways later.
std::string terms_of(const TrainerArguments& arguments, const TrainerOptions& options) {
  const auto size = [](const std::optional<Task>& task) { return task ? task->size() : 0; };
  return c10::str(
      size(options.training), " training samples, ", size(options.evaluation),
      " evaluation samples",
      arguments.eval_batch_size ? c10::str(" in batches of ", *arguments.eval_batch_size) : "",
      ", seed ", arguments.seed, arguments.shuffle ? "" : ", no shuffling",
      arguments.drop_last ? ", --drop-last" : "",
      options.training && !arguments.output.empty() ? ", an output folder" : "");
}

void require_same_terms(const zero::Ballots& all) {
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    throw PeerError(c10::str(
        "rank 0 has ", all[0], " and rank ", rank, " has ", all[rank],
        "; give every rank the whole of the data and the same arguments, and it takes its share"));
  }
}

}  // namespace

Trainer::Run::Run(Trainer& its_trainer, ModulePtr its_model, const TrainerArguments& given,
                  TrainerOptions its_options)
    : owner(its_trainer),
      model(std::move(its_model)),
      asked(given),
      arguments(as_run_here(given)),
      options(std::move(its_options)),
      world(options.engine.world ? *options.engine.world : World::from_environment()),
      log(options.engine.log ? options.engine.log : standard_error_of(world.rank())) {
  options.engine.world = world;
  if (!arguments.steps && !arguments.epochs) arguments.epochs = 1;
  const size_t samples = options.training ? options.training->size() : 0;
  const auto check = [&] {
    if (arguments.eval_every && !options.evaluation) {
      throw UsageError("--eval-every has no data to evaluate on; give some, or leave it out");
    }
    if (options.evaluation && options.evaluation->size() == 0) {
      throw UsageError("the data to evaluate on has no samples; give some, or leave it out");
    }
    if (options.training) {
      sampler.emplace(samples, world,
                      SamplerOptions{.seed = arguments.seed, .shuffle = arguments.shuffle});
    }
    if (!arguments.output.empty()) folder.emplace(arguments.output, arguments.resume);
    const auto saved = folder ? trainer::SavedRun::peek(*folder) : std::nullopt;
    if (saved) adopt_flags(saved->state);
    rate_is_flag = arguments.learning_rate.has_value();
    decay_is_flag = arguments.weight_decay.has_value();
    settled = trainer::settle(arguments, samples, world.size(), saved);
    arguments.learning_rate = settled.learning_rate;
    arguments.weight_decay = settled.weight_decay;
    if (writes()) folder->create();
  };
  sequencer().call({.name = "Trainer", .ballot = terms_of(arguments, options), .check = check},
                   require_same_terms);
  if (folder && sampler)
    checkpoints::require_shared(WorldAccess::ranks(world), folder->checkpoints());
}

void Trainer::Run::initialize() {
  if (!engine) create_engine();
  if (!awaits_scheduler) return;
  const SchedulerSource scheduler = owner.create_scheduler(*engine->optimizer());
  if (!is_empty(scheduler)) engine->set_scheduler(scheduler);
  awaits_scheduler = false;
}

void Trainer::Run::create_engine() {
  trainer::Settled own = settled;  // A refused attempt changes nothing.
  EngineOptions given = options.engine;
  if (!is_empty(given.optimizer) && (asked.learning_rate || asked.weight_decay)) {
    own.notices.emplace_back(
        "--learning-rate and --weight-decay do not reach the program's optimizer");
  }
  if (!is_empty(given.scheduler) && asked.warmup_steps) {
    own.notices.emplace_back("--warmup-steps does not reach the program's scheduler");
  }
  if (!own.config.contains("optimizer.type")) {
    if (is_empty(given.optimizer)) given.optimizer = owner.create_optimizer();
    if (is_empty(given.optimizer)) {
      own.supply_optimizer();
    } else {
      own.config.assign("optimizer=null");
    }
  }
  for (const std::string& notice : own.notices) log(LogLevel::notice, notice);
  engine.emplace(Engine::initialize(model, own.config, given));
  awaits_scheduler = is_empty(given.scheduler) && !own.config.contains("scheduler.type");
}

OptimizerSource Trainer::create_optimizer() { return {}; }

SchedulerSource Trainer::create_scheduler(torch::optim::Optimizer& /*optimizer*/) {
  const auto warmup = static_cast<double>(arguments().warmup_steps.value_or(0));
  if (warmup == 0) return {};
  return ScheduleFunction(
      [warmup](int64_t update) { return std::min(1.0, static_cast<double>(update + 1) / warmup); });
}

}  // namespace tessera
