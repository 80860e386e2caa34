#pragma once

#include <functional>

#include "zero/shards.h"

// Note [Edits under offload]
// The host updates the masters, but an edit to a weight wins over its master, and the weights are
// on the device. Fetching them would double what comes down the bus. So the device takes a checksum
// of a unit's shard after its update and before the next, and only a shard that has changed is
// fetched. An edit goes unseen once in 2^32 times, and one of a single element never does.
//
// Compact masters are there to save memory, so the host keeps no copy of their weights. It fetches
// them for each update, while the bus is idle in that direction.
namespace tessera::zero {

/// Whether the unit's fp32 masters are on the host, and its weights on an accelerator.
bool updates_across_the_bus(Unit& unit);

/// For such a unit, once the current stream follows its new weights.
void note_updated_weights(Unit& unit, int threads);

/// Starts to look for edits since then. The result drops the checksums of the units that have some.
std::function<void()> look_for_edits(Shards& shards);

}  // namespace tessera::zero
