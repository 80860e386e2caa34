#pragma once

#include "engine/config/findings.h"
#include "engine/config/settings.h"

namespace tessera::config {

/// Completes and checks the batch sizes of a validated config, and writes them into `resolved`.
/// With `allow_auto` they are not written while an "auto" could still change them.
BatchSettings resolve_batch(const Cursor& root, const ResolveOptions& options, Node& resolved,
                            Findings& findings);

}  // namespace tessera::config
