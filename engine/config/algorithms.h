#pragma once

#include "engine/config/findings.h"
#include "engine/config/settings.h"

// Validated "optimizer" and "scheduler" sections of a built-in type, as settings.
namespace tessera::config {

OptimizerSettings built_in_optimizer(const Cursor& section, Findings& findings);
SchedulerSettings built_in_scheduler(const Cursor& section, Findings& findings);

}  // namespace tessera::config
