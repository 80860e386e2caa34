#pragma once

#include <cstdint>

#include "integrations/models/rope.h"
#include "integrations/models/section.h"

namespace tessera::models {

/// From the top level of a config.json, with the defaults of `transformers`. Throws `UsageError`.
Rope read_rope(const Section& json, int64_t positions);

}  // namespace tessera::models
