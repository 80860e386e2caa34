#pragma once

#include <optional>
#include <string>
#include <vector>

#include "integrations/exported/baked_in.h"
#include "integrations/exported/subgraphs.h"

namespace tessera::exported {

struct Compiled {
  SharedBlock block;
  BakedIn baked_in;
  /// By output: the module of the running statistic that it replaces, if it replaces one.
  std::vector<std::optional<size_t>> statistics;
};

/// Finds each node's operator, and what the program bakes in. `exported_on` is the type of device
/// that its weights were on. Throws `UsageError` with the cause and the remedy.
Compiled compile(const Program& program, const std::string& exported_on,
                 const CheckpointOptions& recompute);

}  // namespace tessera::exported
