#pragma once

#include "integrations/command/train/plan.h"

namespace tessera::training {

enum class Ranks { from_environment, single_process };

/// Refuses all that `run` would refuse before it builds the model, and creates the output folder.
void rehearse(const Request& request, int ranks);

/// Collective. Trains, and prints progress, the sample and the memory summary on rank 0.
void run(const Request& request, Ranks ranks);

}  // namespace tessera::training
