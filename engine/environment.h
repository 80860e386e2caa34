#pragma once

#include <optional>

#include "zero/comm/mesh.h"

namespace tessera {

struct Launch {
  zero::Rendezvous rendezvous;
  std::optional<int> local_rank = {};
};

/// What the variables of torchrun, Open MPI or Slurm say, in that order. With none, one rank.
Launch launch_from_environment();

/// An environment variable, unless it is unset or empty.
std::optional<std::string> variable(const char* name);

}  // namespace tessera
