#pragma once

#include <optional>

#include "engine/first_values.h"
#include "zero/comm/ranks.h"

// Each rank keeps the model's buffers whole. Both functions are for the body of a call.
namespace tessera {

/// Moves them to `device` with rank 0's values, and casts floating ones to `dtype` if it is given.
void place_buffers(const Inventory& inventory, const FirstValues& values, zero::Ranks& ranks,
                   at::Device device, std::optional<at::ScalarType> dtype);

/// Sets running means and variances to their mean over the ranks that `count` and have finite ones.
void average_statistics(const Inventory& inventory, zero::Ranks& ranks, bool count);

}  // namespace tessera
