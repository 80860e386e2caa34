#pragma once

#include "engine/checkpoint/reader.h"

namespace tessera::checkpoints {

/// Makes each compact tensor, which is stored as two, read as fp32. Throws `FileError` where the
/// two do not fit together.
void decode_compact_tensors(Catalogue& tensors, const Manifest& manifest);

}  // namespace tessera::checkpoints
