#pragma once

namespace tessera::testing::simulated {

/// Gives the simulated accelerator every operator that has a CPU kernel. Call it once.
void register_operators();

}  // namespace tessera::testing::simulated
