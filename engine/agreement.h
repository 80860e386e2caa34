#pragma once

#include <span>

#include "engine/core.h"

// What the ranks compare in `initialize`. Each function is for the body of a call, and throws a
// `PeerError` on every rank that names the first difference.
namespace tessera {

/// Paths that may be each machine's own are left out.
void compare_configs(EngineCore& core);

/// The tensors, the device, and what is known of the optimizers before they are built.
void compare_setups(EngineCore& core, std::span<const optim::Recipe> recipes, at::Device device);

/// Makes the recipe's factory, if it has one, compare the class of what it builds. That decides
/// which collectives follow.
void compare_once_built(EngineCore& core, optim::Recipe& recipe);

/// An opaque object may have copied its rank's own weights, which rank 0's are about to replace.
void warn_of_private_copies(EngineCore& core, const optim::Recipe& recipe);

}  // namespace tessera
