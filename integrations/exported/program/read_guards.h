#pragma once

#include <filesystem>
#include <span>

#include "integrations/exported/program/input_rules.h"
#include "integrations/exported/program/schema_json.h"

namespace tessera::exported {

/// One of `forward`'s arguments, once they are flattened.
struct Leaf {
  std::optional<size_t> tensor = {};  ///< Its index in `InputRules::inputs`.
  std::optional<Number> number = {};  ///< Or what was baked in, unless that is text or None.
};

/// Reads the bounds and the guards of a whole exported program into `rules`, which have its inputs.
void read_guards(const std::filesystem::path& file, const Json& program,
                 std::span<const Leaf> leaves, InputRules& rules);

}  // namespace tessera::exported
