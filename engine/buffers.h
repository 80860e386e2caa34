#pragma once

#include <optional>

#include "engine/first_values.h"
#include "zero/comm/ranks.h"

namespace tessera {

/// For the body of a call. Each rank keeps the model's buffers whole.
/// Moves them to `device` with rank 0's values, and casts floating ones to `dtype` if it is given.
void place_buffers(const Inventory& inventory, const FirstValues& values, zero::Ranks& ranks,
                   at::Device device, std::optional<at::ScalarType> dtype);

}  // namespace tessera
