#pragma once

#include <vector>

#include "engine/checkpoint/draft.h"
#include "engine/checkpoint/restoration.h"

// An opaque optimizer's state, through its own `save` and `load`. What it saves for each parameter
// in LibTorch's usual layout moves with that parameter to any rank. Whatever else it saves, its
// *extras*, returns to the rank that saved it, and so needs the same ranks unless all saved the
// same. Of one that runs whole, rank 0 alone saves anything.
namespace tessera::checkpoints {

void draft_opaque(Draft& draft, EngineCore& core, optim::Managed& managed);
/// Returns the parameters that have state in the checkpoint.
std::vector<size_t> plan_opaque(Restoration& restoration, const Reader& reader,
                                optim::Managed& managed);

}  // namespace tessera::checkpoints
