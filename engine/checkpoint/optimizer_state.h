#pragma once

#include "engine/checkpoint/restoration.h"
#include "engine/checkpoint/writer.h"

// Optimizers and their schedules, into a checkpoint and out of it.
namespace tessera::checkpoints {

/// Adds this rank's shard of `parameter`, if it has any. `read` takes ranges of its unit.
void add_part(Draft& draft, const std::string& name, const zero::Parameter& parameter,
              at::ScalarType dtype, const std::function<at::Tensor(Range)>& read);
/// The same out of an array of its unit.
void add_shard(Draft& draft, const std::string& name, const zero::Parameter& parameter,
               offload::Array& array);

void draft_optimizers(Draft& draft, EngineCore& core);

/// The groups, their hyperparameters and the schedules' positions.
void plan_schedules(Restoration& restoration, const Reader& reader);
/// After those, since they may bring parameters into an optimizer.
void plan_optimizer_states(Restoration& restoration, const Reader& reader);

}  // namespace tessera::checkpoints
