#pragma once

#include <cstdint>
#include <optional>

#include "integrations/trainer/run_folder.h"
#include "tessera/engine.h"
#include "tessera/log.h"

namespace tessera::trainer {

/// Writes a run's logs into its folder, and holds the folder's lock. No call is collective.
class RunLogs {
 public:
  /// `folder` is null on a rank that writes nothing, and every call then does nothing. It and `log`
  /// must outlive this.
  RunLogs(const RunFolder* folder, const LogSink& log) : folder_(folder), log_(log) {}

  /// Keeps other runs from training into the folder. Throws `UsageError` if one does.
  void lock();
  void unlock() { lock_.reset(); }
  /// Throws `UsageError` if the folder holds any.
  void require_no_checkpoint() const;

  /// Makes the logs this run's, unless that is done: see `RunFolder::rewind`.
  void take_over(std::optional<int64_t> resumed_step);
  /// Describes the run, and opens the log of steps to go on from the engine's step.
  std::optional<JsonLines> open_steps(const Engine& engine,
                                      const TrainerArguments& arguments) const;
  void drop_evaluations_from(int64_t step) const;
  void write_evaluation(int64_t step, const Metrics& metrics) const;

 private:
  const RunFolder* folder_;
  const LogSink& log_;
  std::optional<RunFolder::Lock> lock_;
  bool taken_over_ = false;
};

}  // namespace tessera::trainer
