#pragma once

#include "engine/config/findings.h"
#include "engine/config/settings.h"

namespace tessera::config {

/// Reads the keys of hybrid sharding and of hpZ into `zero`, which has the stage already.
void read_shard_sizes(const Cursor& root, const ResolveOptions& options, ZeroSettings& zero,
                      Findings& findings);

}  // namespace tessera::config
