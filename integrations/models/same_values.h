#pragma once

#include "engine/files/weight_files.h"

namespace tessera::models {

/// Whether two tensors of one shape hold the same numbers. Each is F64, F32, F16 or BF16.
bool hold_same_values(const files::WeightFiles& weights, const files::TensorInfo& a,
                      const files::TensorInfo& b);

}  // namespace tessera::models
