#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/restoration.h"

// Optimizers' groups, hyperparameters and schedules, into a checkpoint and out of it.
namespace tessera::checkpoints {

/// Those keys of the optimizer's entry in the manifest.
Json describe_schedule(EngineCore& core, size_t optimizer);

/// The optimizer's entry. If there is none, the refusal offers to switch `option` off.
const Json& saved_entry(const Restoration& restoration, const Reader& reader,
                        const optim::Managed& managed, const char* option);

/// `missing` names the model's tensors that the checkpoint lacks.
void plan_schedules(Restoration& restoration, const Reader& reader,
                    const std::vector<std::string>& missing);

}  // namespace tessera::checkpoints
