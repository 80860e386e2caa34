#pragma once

#include <string>

#include "integrations/exported/baked_in.h"
#include "integrations/exported/subgraphs.h"

namespace tessera::exported {

struct Compiled {
  SharedBlock block;
  BakedIn baked_in;
};

/// Finds each node's operator, and what the program bakes in. `exported_on` is the type of device
/// that its weights were on. Throws `UsageError` with the cause and the remedy.
Compiled compile(const Program& program, const std::string& exported_on,
                 const CheckpointOptions& recompute);

}  // namespace tessera::exported
