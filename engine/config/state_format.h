#pragma once

#include <optional>
#include <string>

#include "engine/config/findings.h"
#include "engine/config/settings.h"

namespace tessera::config {

/// Reads the keys of compact state, tessera's and DeepSpeed's, into `precision`, which has the
/// weights' dtype already.
void read_state_format(const Cursor& root, PrecisionSettings& precision, Findings& findings);

/// Why an optimizer cannot keep its state so, with the remedy. It has no `rule` unless it is fused.
std::optional<std::string> obstacle_to(kernels::StateFormat format, const std::string& optimizer,
                                       const kernels::Rule* rule);

}  // namespace tessera::config
