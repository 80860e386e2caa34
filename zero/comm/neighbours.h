#pragma once

#include "zero/comm/backends/link.h"
#include "zero/comm/partition.h"

namespace tessera::zero {

struct Neighbours {
  Partition machines;
  /// The ranks of this machine that may run on this rank's cores, itself among them. They are fewer
  /// than all if a launcher binds them.
  int sharers_of_cores = 1;
};

/// Collective.
Neighbours find_neighbours(int rank, const Share& share);

}  // namespace tessera::zero
