#pragma once

namespace tessera::checkpoints {

/// Which run an engine's checkpoints belong to.
struct Lineage {};

}  // namespace tessera::checkpoints
