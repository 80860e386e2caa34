#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "integrations/trainer/best_result.h"
#include "integrations/trainer/lazy_engine.h"
#include "integrations/trainer/run_arguments.h"
#include "integrations/trainer/run_folder.h"
#include "integrations/trainer/training_data.h"

namespace tessera::trainer {

/// Resumes a run and saves it. The arguments and the data each keep their own keys in a
/// checkpoint's client state.
class RunCheckpoints {
 public:
  /// What these refer to must outlive it.
  struct Collaborators {
    LazyEngine& engine;
    const RunArguments& arguments;
    const RunFolder* folder;  ///< Null without --output.
    TrainingData* data;       ///< Null if the run only evaluates.
    BestResult& best;
    const Config& client_state;
    bool excludes_frozen;
    const LogSink& log;
    std::function<void(const std::filesystem::path&)> on_save;
  };

  explicit RunCheckpoints(Collaborators collaborators);

  /// Collective. The engine, ready to run: until a call has succeeded, this initializes it and
  /// under --resume loads the latest checkpoint.
  Engine& ready_engine();
  /// Whether `ready_engine` has succeeded.
  bool is_ready() const { return ready_; }
  const std::optional<LoadReport>& resumed() const { return resumed_; }
  std::optional<int64_t> resumed_step() const { return resumed_step_; }

  /// Collective. Starts to save, and returns the path. Throws `UsageError` without a folder.
  std::filesystem::path save();
  /// Collective. Does nothing without a folder, or if no step was taken since the last save or
  /// since the run began.
  void save_if_unsaved();
  /// Collective. Judges an evaluation of the present step, and saves it if it is the best so far.
  void keep_if_best(const Metrics& metrics, bool scheduled);
  /// Collective. Throws `UsageError` if there is none.
  void load_best();

 private:
  std::filesystem::path start_save(SaveOptions options);

  Collaborators with_;
  bool ready_ = false;
  std::optional<LoadReport> resumed_;
  std::optional<int64_t> resumed_step_;
  int64_t saved_step_ = 0;
  bool has_saved_ = false;
};

}  // namespace tessera::trainer
