#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/engine.h"
#include "tessera/export.h"
#include "tessera/sampler.h"
#include "tessera/task.h"
#include "tessera/trainer_arguments.h"

namespace tessera {

class Trainer;

/// Combined over all batches and ranks, and the same on every rank.
using Metrics = std::map<std::string, double>;

/// One step, even a skipped one. In metrics.jsonl, a loss that is not finite is null.
struct StepReport {
  int64_t step = 0;   ///< From 1.
  int64_t epoch = 0;  ///< From 0.
  bool applied = false;
  double loss = 0;             ///< The weighted mean over the global batch.
  double weight = 0;           ///< What that is a mean over.
  double lr = 0;               ///< The first group's rate in this step's update.
  double grad_norm = 0;        ///< Before clipping.
  double step_seconds = 0;     ///< On this rank, since the previous step ended.
  int64_t peak_rss_bytes = 0;  ///< The largest of any rank.
  Metrics metrics = {};
};

/// Called on every rank, between steps, so it may make collective calls such as `Trainer::save`.
class TESSERA_API TrainerCallback {
 public:
  virtual ~TrainerCallback() = default;

  /// After any checkpoint has been loaded.
  virtual void on_train_begin(Trainer& /*trainer*/) {}
  virtual void on_step(Trainer& /*trainer*/, const StepReport& /*report*/) {}
  virtual void on_epoch_end(Trainer& /*trainer*/, int64_t /*epoch*/) {}
  /// `metrics` has "loss" beside the task's own.
  virtual void on_evaluation(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}
  /// Before reading `checkpoint`, call `Engine::wait_for_checkpoint`.
  virtual void on_save(Trainer& /*trainer*/, const std::filesystem::path& /*checkpoint*/) {}
  virtual void on_train_end(Trainer& /*trainer*/) {}
};

struct TrainerOptions {
  std::optional<Task> training = {};
  std::optional<Task> evaluation = {};
  std::vector<std::shared_ptr<TrainerCallback>> callbacks = {};
  /// For `Engine::initialize`.
  EngineOptions engine = {};
  /// Saved with each checkpoint, which keeps the key "trainer" for itself.
  Config client_state = {};
  /// False leaves out the checkpoint at the end, unless there is `save_every` or a stop.
  bool save_at_end = true;
  /// As in `SaveOptions`. A resumed run must start from the same frozen weights.
  bool exclude_frozen_parameters = false;
};

/// The evaluation in training that was best by `TrainerArguments::best_metric`.
struct BestCheckpoint {
  int64_t step = 0;
  double value = 0;
  std::filesystem::path path = {};  ///< Empty without an output folder.
};

/// Runs the training loop over an `Engine`. If a task or a callback throws on one rank, the others
/// throw `PeerError`.
class TESSERA_API Trainer {
 public:
  /// Joins the ranks, and throws `UsageError` or `ConfigError` for arguments that do not fit. All
  /// ranks must see the same output folder, and agree on the size of the data, the seed, `shuffle`,
  /// `drop_last` and `eval_batch_size`.
  Trainer(const ModulePtr& model, const TrainerArguments& arguments, TrainerOptions options);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  virtual ~Trainer();

  /// Collective. Resumes if asked to, and trains to the end, or until its patience runs out. False
  /// if `stop` ended it early; a further call then goes on.
  bool train();
  /// Collective. Scores every sample once, without gradients and with the modules in evaluation
  /// mode. Without a task it takes that of the options, and tells the monitors and callbacks.
  Metrics evaluate();
  Metrics evaluate(const Task& task);
  /// Collective. Starts to save a checkpoint in the output folder, and returns its path.
  std::filesystem::path save();
  /// Ends training on all ranks after the present step, with a checkpoint if there is an output
  /// folder. One rank may call it alone, from any thread or a signal handler.
  void stop() noexcept;

  /// That of the run which it resumes counts too.
  const std::optional<BestCheckpoint>& best() const;
  /// Collective. Gives the model the weights and buffers of that checkpoint, to evaluate or export
  /// them. The optimizer's state and the counters stay those of the last step.
  void load_best();

  /// The first call initializes it, and is collective. Register states or an `Ema` before `train`.
  Engine& engine();
  /// `learning_rate` and `weight_decay` are always set: by a flag, the config or the defaults.
  const TrainerArguments& arguments() const;
  /// The step at which training will end.
  int64_t total_steps() const;
  /// What resuming has loaded, if anything.
  const std::optional<LoadReport>& resumed() const;

 protected:
  /// Called only if neither the config nor the options name an optimizer. `{}`, the default, stands
  /// for AdamW with the arguments' rate and decay.
  virtual OptimizerSource create_optimizer();
  /// Called only if neither names a scheduler. By default the rate rises in a line over
  /// `warmup_steps`, and then stays.
  virtual SchedulerSource create_scheduler(torch::optim::Optimizer& optimizer);

 private:
  struct Run;
  std::unique_ptr<Run> run_;
};

}  // namespace tessera
