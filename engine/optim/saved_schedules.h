#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/load_plan.h"
#include "engine/optim/optimizers.h"

// Optimizers' groups, hyperparameters and schedules, into a checkpoint and out of it.
namespace tessera::optim {

/// Those keys of the optimizer's entry in the manifest.
checkpoints::Json describe_schedule(Optimizers& optimizers, size_t optimizer);

/// The optimizer's entry. If there is none, the refusal offers to switch `option` off.
const checkpoints::Json& saved_entry(const checkpoints::LoadPlan& plan,
                                     const checkpoints::Reader& reader,
                                     const EngineOptimizer& engine_optimizer, const char* option);

/// `missing` names the model's tensors that the checkpoint lacks.
void plan_schedules(checkpoints::LoadPlan& plan, Optimizers& optimizers,
                    const checkpoints::Reader& reader, const std::vector<std::string>& missing);

}  // namespace tessera::optim
