#pragma once

#include <functional>

#include "zero/shards.h"

namespace tessera::optim {

/// Inside a collective call. Runs `build` while the parameters are in full precision on
/// `opaque_device`. Each is whole only while an operator uses it, so every rank must run the same
/// operators.
void with_whole_parameters(zero::Shards& shards, const std::function<void()>& build);

}  // namespace tessera::optim
