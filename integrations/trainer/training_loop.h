#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "integrations/trainer/evaluator.h"
#include "integrations/trainer/run_arguments.h"
#include "integrations/trainer/run_checkpoints.h"
#include "integrations/trainer/run_logs.h"
#include "integrations/trainer/training_data.h"
#include "tessera/trainer.h"

namespace tessera::trainer {

/// Takes a run's steps, and decides when to evaluate, save and stop. `train`, `evaluate` and `stop`
/// have the contracts of `Trainer`'s, but the caller tells the other ranks of an exception.
class TrainingLoop {
 public:
  /// As in `TrainerCallback`. All must be set. They may call back into the loop and its
  /// collaborators.
  struct Callbacks {
    std::function<void()> on_train_begin;
    std::function<void(const StepReport&)> on_step;
    std::function<void(int64_t epoch)> on_epoch_end;
    std::function<void(const Metrics&)> on_evaluation;
    std::function<void()> on_train_end;
  };

  /// What these refer to must outlive it.
  struct Collaborators {
    const World& world;
    const RunArguments& arguments;
    TrainingData* data;      ///< Null if the run only evaluates.
    const Task* evaluation;  ///< Null if there is none.
    const Evaluator& evaluator;
    RunCheckpoints& checkpoints;
    const BestResult& best;
    RunLogs& logs;
    const LogSink& log;
  };

  struct Options {
    bool save_at_end = true;
    bool evaluate_in_training = true;  ///< False leaves it to calls of `evaluate`.
  };

  TrainingLoop(const Collaborators& collaborators, Callbacks callbacks, Options options);

  bool train();
  Metrics evaluate() { return evaluate(Occasion::call); }
  void stop() noexcept { stop_requested_ = true; }

 private:
  enum class Occasion { call, schedule, end };

  Metrics evaluate(Occasion occasion);
  StepReport step(Engine& engine);
  bool finished(const Engine& engine) const;
  /// Collective.
  bool any_rank_stops() const;

  Collaborators with_;
  Callbacks callbacks_;
  Options options_;
  int64_t evaluated_step_ = -1;
  int64_t judged_step_ = -1;
  std::atomic<bool> stop_requested_ = false;
};

}  // namespace tessera::trainer
