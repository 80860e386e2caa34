#pragma once

#include <vector>

#include "engine/checkpoint/draft.h"
#include "engine/checkpoint/restoration.h"

// Buffers are the model's to resize, to give another dtype, to replace, and to register late: after
// `initialize`, as a cache may be on its first use.
namespace tessera::checkpoints {

struct LiveBuffer {
  ModelTensor entry;
  Changes changes;  ///< Since `initialize`.
  bool late = false;
};

/// Those of the inventory in its order, as the model has them now, and then the late ones.
std::vector<LiveBuffer> live_buffers(const EngineCore& core);
/// Without the late ones, which a model that starts afresh lacks.
std::vector<LiveBuffer> first_buffers(const EngineCore& core);

/// For the body of a call. A rank writes a buffer only where its own differs from rank 0's.
void draft_buffers(Draft& draft, EngineCore& core);

/// The saved run's weights and buffers, the late ones too. If `strict`, the model must have those.
Catalogue model_to_load(const Restoration& restoration, const Reader& reader, int rank,
                        bool strict);

void plan_buffer(Restoration& restoration, const LiveBuffer& buffer, const Stored& stored);

}  // namespace tessera::checkpoints
