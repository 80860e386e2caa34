#pragma once

#include <string_view>
#include <vector>

#include "integrations/exported/program/program.h"

namespace tessera::exported {

/// The target of a node that runs its first input, a graph, on the others, and again in backward.
/// Unlike other graphs, that one numbers its inputs and outputs as the graph around it does.
inline constexpr std::string_view kRecompute = "tessera.recompute";

/// Folds each call of a module that is `chosen`, by its index, into one such node. Calls inside
/// such a call are left alone.
void fold_calls(Graph& graph, const std::vector<bool>& chosen);

}  // namespace tessera::exported
