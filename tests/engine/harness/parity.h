#pragma once

#include "tests/engine/harness/reference.h"

namespace tessera::testing {

/// How far weights may be from those of the reference.
double tolerance_of(at::ScalarType dtype);

/// Twenty clipped updates of `Oddities` in this mode, against the reference.
void expect_parity_in(const Mode& mode, const std::vector<std::string>& settings = {},
                      const EngineOptions& options = {});

}  // namespace tessera::testing
