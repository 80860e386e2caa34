#include "tessera/trainer.h"

#include <ATen/core/grad_mode.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "engine/default_log.h"
#include "engine/trial.h"
#include "engine/world_access.h"
#include "integrations/trainer/run_folder.h"
#include "integrations/trainer/settle.h"
#include "integrations/trainer/tally.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using Position = DistributedSampler::Position;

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

/// A trial of `tessera tune` must leave the user's files alone, and needs only a few steps' time.
TrainerArguments as_run_here(TrainerArguments arguments) {
  if (!in_trial()) return arguments;
  arguments.output.clear();
  arguments.save_every.reset();
  arguments.resume = false;
  return arguments;
}

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

}  // namespace

struct Trainer::Run {
  Run(Trainer& its_trainer, ModulePtr its_model, const TrainerArguments& given,
      TrainerOptions its_options);

  zero::Sequencer& sequencer() const { return WorldAccess::ranks(world).sequencer(); }
  bool writes() const { return folder && world.rank() == 0; }
  template <class Method, class... Values>
  void tell(Method method, const Values&... values) {
    for (const auto& callback : options.callbacks) (*callback.*method)(owner, values...);
  }

  void initialize();
  /// Initializes and resumes, unless that is done.
  void begin();
  void restore_hyperparameters(const Config& saved);
  void restore_position(const Config& saved);
  /// The engine's, with the hyperparameters that a checkpoint has brought.
  Config config_in_force() const;
  bool train();
  bool finished() const;
  bool agree_to_stop();
  StepReport step();
  /// Under `drop_last`, moves on to the next epoch unless this one still fills a step.
  void skip_short_end();
  Metrics score(const Task& task);
  Metrics evaluate();
  std::filesystem::path save();

  Trainer& owner;
  ModulePtr model;
  TrainerArguments asked;
  TrainerArguments arguments;  ///< As they hold.
  TrainerOptions options;
  World world;
  LogSink log;
  trainer::Settled settled;
  std::optional<trainer::RunFolder> folder;
  std::optional<DistributedSampler> sampler;
  std::optional<Engine> engine;
  std::optional<LoadReport> resumed;

  bool begun = false;
  Position position;  ///< After the last whole step.
  int64_t saved_step = 0;
  int64_t evaluated_step = -1;
  std::atomic<bool> stop_wanted = false;
};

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
    settled = trainer::settle(arguments, samples, world.size());
    arguments.learning_rate = settled.learning_rate;
    arguments.weight_decay = settled.weight_decay;
    if (!arguments.output.empty()) folder.emplace(arguments.output, arguments.resume);
    if (writes() && folder->create() && !arguments.resume) {
      settled.notices.push_back("replacing " + folder->metrics().string() + " of an earlier run");
    }
  };
  // Ranks that differ in any of this would quietly train on the wrong samples, or part ways later.
  const std::string terms = c10::str(
      samples, " training samples, ", options.evaluation ? options.evaluation->size() : 0,
      " evaluation samples, seed ", arguments.seed, arguments.shuffle ? "" : ", no shuffling");
  sequencer().call({.name = "Trainer", .ballot = terms, .check = check},
                   [](const zero::Ballots& all) {
                     for (size_t rank = 1; rank < all.size(); ++rank) {
                       if (all[rank] == all[0]) continue;
                       throw PeerError(c10::str("rank 0 has ", all[0], " and rank ", rank, " has ",
                                                all[rank], "; give every rank the whole of the ",
                                                "data and the same seed, and it takes its share"));
                     }
                   });
}

void Trainer::Run::initialize() {
  trainer::Settled own = settled;  // A refused attempt changes nothing.
  EngineOptions given = options.engine;
  const auto is_empty = [](const auto& source) { return source.index() == 0; };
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
  if (!is_empty(given.scheduler) || own.config.contains("scheduler.type")) return;
  const SchedulerSource scheduler = owner.create_scheduler(*engine->optimizer());
  if (!is_empty(scheduler)) engine->set_scheduler(scheduler);
}

void Trainer::Run::begin() {
  if (begun) return;
  if (!engine) initialize();
  if (arguments.resume) {
    resumed = engine->load_checkpoint(folder->checkpoints(), {.tag = folder->resume_tag()});
  }
  if (resumed && sampler) {
    restore_hyperparameters(resumed->client_state);
    restore_position(resumed->client_state);
  }
  saved_step = engine->global_steps();
  if (writes()) trainer::JsonLines::cut(folder->evaluations(), resumed ? saved_step : -1);
  begun = true;
}

void Trainer::Run::restore_hyperparameters(const Config& saved) {
  const auto restore = [&](const char* flag, const char* key, auto field) {
    if (!saved.contains(key)) return;
    const double value = saved.get<double>(key);
    if ((asked.*field).value_or(value) != value) {
      throw UsageError(c10::str("the saved run had ", flag, " ", value, ", which resuming keeps; ",
                                "give the same, or start a new run from its weights"));
    }
    arguments.*field = value;
  };
  restore("--learning-rate", "trainer.learning_rate", &TrainerArguments::learning_rate);
  restore("--weight-decay", "trainer.weight_decay", &TrainerArguments::weight_decay);
}

Config Trainer::Run::config_in_force() const {
  Config config = engine->config();
  if (arguments.learning_rate != settled.learning_rate && config.contains("optimizer")) {
    config.set("optimizer.params.lr", *arguments.learning_rate);
  }
  if (arguments.weight_decay != settled.weight_decay && config.contains("optimizer")) {
    config.set("optimizer.params.weight_decay", *arguments.weight_decay);
  }
  return config;
}

void Trainer::Run::restore_position(const Config& saved) {
  const auto size = static_cast<int64_t>(options.training->size());
  if (!saved.contains("trainer.epoch")) {  // Saved by a loop of the user's own.
    position = {engine->global_samples() / size, engine->global_samples() % size};
    return;
  }
  if (const auto seed = saved.get<int64_t>("trainer.seed"); seed != arguments.seed) {
    throw UsageError(c10::str("the saved run had seed ", seed, "; resume with the same"));
  }
  position = {saved.get<int64_t>("trainer.epoch"), saved.get<int64_t>("trainer.samples")};
  if (saved.get<int64_t>("trainer.size") == size &&
      saved.get<bool>("trainer.shuffle") == arguments.shuffle) {
    return;
  }
  log(LogLevel::notice, "the saved run had other data, or another order; its epoch starts afresh");
  position.samples = 0;
}

bool Trainer::Run::train() {
  if (!sampler) throw UsageError("Trainer::train: there is no data; set TrainerOptions::training");
  begin();
  engine->zero_grad();  // An earlier call may have failed inside a step.
  sampler->seek(position);
  skip_short_end();
  tell(&TrainerCallback::on_train_begin);
  std::optional<trainer::JsonLines> file;
  if (writes()) {
    folder->describe(config_in_force(), arguments);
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
  if (whole && evaluates && evaluated_step != engine->global_steps()) evaluate();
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
  trainer::Tally tally;
  sampler->reset();
  for (int64_t taken = 1, last = accumulation; taken <= last; ++taken) {
    const Task::Indices indices = sampler->next(engine->train_micro_batch_size_per_gpu()).value();
    const int64_t samples = sampler->advance();
    if (sampler->position().epoch != epoch) {
      last = taken;
      engine->close_accumulation_window();
    }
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
  if (writes()) trainer::JsonLines(folder->evaluations()).write(evaluated_step, metrics);
  for (const auto& [name, value] : metrics) engine->record("Eval/" + name, value);
  tell(&TrainerCallback::on_evaluation, metrics);
  return metrics;
}

std::filesystem::path Trainer::Run::save() {
  if (in_trial()) return {};
  if (!folder) throw UsageError("Trainer::save: there is no folder to save in; give --output");
  begin();
  Config state = options.client_state;
  if (sampler) {
    state.set("trainer.epoch", position.epoch)
        .set("trainer.samples", position.samples)
        .set("trainer.size", options.training->size())
        .set("trainer.seed", arguments.seed)
        .set("trainer.shuffle", arguments.shuffle)
        .set("trainer.learning_rate", *arguments.learning_rate)
        .set("trainer.weight_decay", *arguments.weight_decay);
  }
  std::filesystem::path path = engine->save_checkpoint(
      folder->checkpoints(), {.client_state = state,
                              .keep_last = static_cast<int>(arguments.keep_last),
                              .asynchronous = true});
  saved_step = engine->global_steps();
  tell(&TrainerCallback::on_save, path);
  return path;
}

Trainer::Trainer(const ModulePtr& model, const TrainerArguments& arguments, TrainerOptions options)
    : run_(std::make_unique<Run>(*this, model, arguments, std::move(options))) {}

Trainer::~Trainer() = default;

bool Trainer::train() {
  bool whole = false;
  run_->sequencer().guard("Trainer::train", [&] { whole = run_->train(); });
  return whole;
}

Metrics Trainer::evaluate() {
  Metrics metrics;
  run_->sequencer().guard("Trainer::evaluate", [&] { metrics = run_->evaluate(); });
  return metrics;
}

Metrics Trainer::evaluate(const Task& task) {
  Metrics metrics;
  run_->sequencer().guard("Trainer::evaluate", [&] { metrics = run_->score(task); });
  return metrics;
}

std::filesystem::path Trainer::save() {
  std::filesystem::path path;
  run_->sequencer().guard("Trainer::save", [&] { path = run_->save(); });
  return path;
}

void Trainer::stop() noexcept { run_->stop_wanted = true; }

Engine& Trainer::engine() {
  if (!run_->engine) run_->sequencer().guard("Trainer::engine", [&] { run_->initialize(); });
  return *run_->engine;
}

const TrainerArguments& Trainer::arguments() const { return run_->arguments; }
int64_t Trainer::total_steps() const { return run_->settled.total_steps; }
const std::optional<LoadReport>& Trainer::resumed() const { return run_->resumed; }

OptimizerSource Trainer::create_optimizer() { return {}; }

SchedulerSource Trainer::create_scheduler(torch::optim::Optimizer& /*optimizer*/) {
  const auto warmup = static_cast<double>(arguments().warmup_steps.value_or(0));
  if (warmup == 0) return {};
  return ScheduleFunction(
      [warmup](int64_t update) { return std::min(1.0, static_cast<double>(update + 1) / warmup); });
}

}  // namespace tessera
