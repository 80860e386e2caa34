#pragma once

#include <optional>

#include "engine/config/key.h"

namespace tessera::config {

/// `given` in the canonical form of a key that is no section, or nothing if it does not fit.
std::optional<Node> canonical_value(const Key& key, const Node& given);

/// Whether a canonical value asks for anything that the key's default does not.
bool switches_on(const Key& key, const Node& value);

}  // namespace tessera::config
