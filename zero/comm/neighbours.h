#pragma once

#include "zero/comm/backends/link.h"

namespace tessera::zero {

/// The ranks on this rank's machine. The counts include itself.
struct Neighbours {
  int count = 1;
  int place = 0;  ///< This rank's, among them.
  /// Those that may run on this rank's cores: fewer than `count` if a launcher binds them.
  int sharers_of_cores = 1;
};

/// Collective.
Neighbours find_neighbours(int rank, const Share& share);

}  // namespace tessera::zero
