#pragma once

#include "engine/config/findings.h"
#include "engine/config/settings.h"

namespace tessera::config {

/// Completes and checks the batch sizes of a validated config, and writes them into `resolved`.
/// With `allow_auto` they are not written while an "auto" could still change them.
BatchSettings resolve_batch(const Cursor& root, const ResolveOptions& options, Node& resolved,
                            Findings& findings);

/// The only number of ranks that the batch sizes of an unvalidated config fit, or else 1.
int implied_ranks(const Cursor& root);

}  // namespace tessera::config
