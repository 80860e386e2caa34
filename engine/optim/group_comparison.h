#pragma once

#include <cstdint>

#include "engine/optim/optimizers.h"

// Each rank updates its own shards, so all must have the same parameter groups, hyperparameters and
// frozen parameters. They exchange a hash before every update, and the details only if it differs.
namespace tessera::optim {

/// Throws `UsageError` for a hyperparameter that makes no sense.
uint64_t hash_of_groups(Optimizers& optimizers);

/// Inside a collective call. Throws a `PeerError` that names the first difference.
[[noreturn]] void refuse_different_groups(Optimizers& optimizers);

}  // namespace tessera::optim
