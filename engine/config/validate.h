#pragma once

#include "engine/config/findings.h"
#include "engine/config/node.h"
#include "engine/config/resolve.h"

namespace tessera::config {

enum class Autos { stand, take_defaults };

/// Checks each key by itself against its declaration. The result has current names, values of the
/// declared types and the defaults of honoured keys. Unknown keys are gone.
Node validate(const Node& root, const ResolveOptions& options, Autos autos, Findings& findings);

/// Drops the nulls that stand in for values.
Node without_guesses(Node validated);

}  // namespace tessera::config
