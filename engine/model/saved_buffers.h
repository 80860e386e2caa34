#pragma once

#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"
#include "engine/model/model.h"

// A model's buffers, into a checkpoint and out of it.
namespace tessera {

/// Inside a collective call. A rank writes a buffer only where its own differs from rank 0's.
void save_buffers(checkpoints::SavePlan& plan, const Model& model, zero::Ranks& ranks);

/// The saved run's weights and buffers, the late ones too. If `strict`, the model must have those.
checkpoints::Catalogue tensors_to_load(const checkpoints::LoadPlan& plan, const Model& model,
                                       const checkpoints::Reader& reader, int rank, bool strict);

void plan_buffer(checkpoints::LoadPlan& plan, const LiveBuffer& buffer,
                 const checkpoints::Stored& stored);

}  // namespace tessera
