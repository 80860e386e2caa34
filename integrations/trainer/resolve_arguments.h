#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "integrations/trainer/saved_run.h"
#include "tessera/trainer_arguments.h"

namespace tessera::trainer {

/// A config that has taken in the arguments, so that each value has one source.
struct ResolvedArguments {
  /// Gives the config AdamW, with the parameters that it already has.
  void supply_optimizer();

  /// Its "auto"s are filled. If it names no optimizer, it still has that one's parameters.
  Config config;
  /// As far as they go without an optimizer or a scheduler.
  config::Settings settings = {};
  int64_t total_steps = 0;
  /// How many more steps the epochs before a resume took than they would with this batch and data.
  int64_t extra_steps = 0;
  double learning_rate = 0;
  double weight_decay = 0;
  std::vector<std::string> notices = {};  ///< What was decided on the user's behalf.
};

/// Throws `UsageError` or `ConfigError`. Without training data, `samples` is 0. `saved` is the run
/// to resume. Its rate and decay hold where nothing gives others, and its steps count towards the
/// total.
ResolvedArguments resolve_arguments(const TrainerArguments& arguments, size_t samples, int ranks,
                                    const std::optional<SavedRun>& saved = {});

/// What the config and the assignments give, without the flags that override them.
struct ConfiguredValues {
  std::optional<double> learning_rate;
  std::optional<double> warmup_max_lr;  ///< The scheduler's.
  std::optional<double> weight_decay;
};
ConfiguredValues configured_values(const TrainerArguments& arguments);

}  // namespace tessera::trainer
