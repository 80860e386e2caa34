#pragma once

#include "engine/checkpoint/draft.h"
#include "engine/checkpoint/restoration.h"

// Optimizers' states, into a checkpoint and out of it.
namespace tessera::checkpoints {

/// With their groups and schedules.
void draft_optimizers(Draft& draft, EngineCore& core);

/// After `plan_schedules`, which may bring parameters into an optimizer.
void plan_optimizer_states(Restoration& restoration, const Reader& reader);

}  // namespace tessera::checkpoints
