#pragma once

#include <vector>

#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"
#include "engine/optim/optimizers.h"

// An opaque optimizer's state, through its own `save` and `load`. What it saves for each parameter
// in LibTorch's usual layout moves with that parameter to any rank. Whatever else it saves, its
// *extras*, returns to the rank that saved it, and so needs the same ranks unless all saved the
// same. Of one that runs whole, rank 0 alone saves anything.
namespace tessera::optim {

void save_opaque(checkpoints::SavePlan& plan, Optimizers& optimizers,
                 EngineOptimizer& engine_optimizer);
/// Returns the parameters that have state in the checkpoint.
std::vector<size_t> plan_opaque(checkpoints::LoadPlan& plan, Optimizers& optimizers,
                                const checkpoints::Reader& reader,
                                EngineOptimizer& engine_optimizer);

}  // namespace tessera::optim
