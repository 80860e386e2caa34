#pragma once

#include <optional>
#include <vector>

#include "engine/checkpoint/load_plan.h"
#include "engine/optim/optimizers.h"

// Note [Changed hyperparameters]
// A checkpoint has each group's hyperparameters twice: as `initialize` set them up, and as
// schedules and the program had left them. One that this run sets up otherwise was changed by the
// user, and takes effect. Every other goes on as it was saved.
namespace tessera::optim {

/// One of the groups that an optimizer has after a load.
struct Pairing {
  size_t saved = 0;                  ///< The checkpoint's group that it goes on from.
  std::optional<size_t> first = {};  ///< The group that this run set up for its parameters.
  bool is_own = false;               ///< This run has it already, at the same place.
};

/// Adds the groups' options and rates to an optimizer's entry, which has its "groups".
void describe_options(checkpoints::Json& entry, EngineOptimizer& engine_optimizer);

/// Returns `progress` with the groups' rates. See Note [Changed hyperparameters].
Scheduling::Progress plan_options(checkpoints::LoadPlan& plan, EngineOptimizer& engine_optimizer,
                                  const checkpoints::Json& saved,
                                  const std::vector<Pairing>& pairings,
                                  Scheduling::Progress progress);

}  // namespace tessera::optim
