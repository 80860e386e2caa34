#pragma once

#include <map>
#include <string>

#include "integrations/exported/program/program.h"
#include "integrations/exported/program/schema_json.h"

namespace tessera::exported {

/// Reads the top graph into `program`, whose `modules` are there already, and gives those their
/// classes. Returns that graph's values by name.
std::map<std::string, ValueId> read_graph(const Json& graph, Program& program);

}  // namespace tessera::exported
