#pragma once

#include <optional>
#include <string>

#include "tessera/optimizers.h"

namespace tessera::optim {

/// Where an optimizer or a scheduler comes from.
enum class Origin { none, config, function, factory, object };

/// An argument wins over the config's section. A null argument is none.
Origin origin_of(const OptimizerSource& argument, bool configured);
Origin origin_of(const SchedulerSource& argument, bool configured);

/// The ownership table: why this pair is refused and what to do, or nothing if it is allowed.
std::optional<std::string> refusal(Origin optimizer, Origin scheduler);

/// Such as "from the config".
const char* describe(Origin origin);

/// "the optimizer" for the main one, and otherwise "the optimizer "gates"".
std::string title(const std::string& name);

}  // namespace tessera::optim
