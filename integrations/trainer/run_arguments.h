#pragma once

#include <cstddef>
#include <optional>

#include "integrations/trainer/resolve_arguments.h"
#include "integrations/trainer/saved_run.h"
#include "tessera/log.h"
#include "tessera/trainer_arguments.h"

namespace tessera::trainer {

/// The arguments of a run, completed by the config, the defaults and the run that it resumes. They
/// never change afterwards.
class RunArguments {
 public:
  /// Takes and throws what `resolve_arguments` does. The saved run's flags for the optimizer and
  /// the schedule hold where `given` leaves them out and has not changed the config's value.
  RunArguments(const TrainerArguments& given, size_t samples, int ranks,
               const std::optional<SavedRun>& saved, const LogSink& log);

  const TrainerArguments& given() const { return given_; }
  /// Those in force. `learning_rate` and `weight_decay` are always set.
  const TrainerArguments& effective() const { return effective_; }
  const ResolvedArguments& resolved() const { return resolved_; }

  /// Adds to a checkpoint's client state what the constructor needs of a saved run.
  void save(Config& state) const;

 private:
  TrainerArguments given_;
  TrainerArguments effective_;
  ResolvedArguments resolved_;
  bool rate_is_flag_ = false;  ///< It then overrides the config's, in a resumed run too.
  bool decay_is_flag_ = false;
};

}  // namespace tessera::trainer
