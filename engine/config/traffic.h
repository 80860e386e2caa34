#pragma once

#include <cstdint>

#include "engine/config/settings.h"

namespace tessera::config {

/// The bytes that the ranks of one machine send in one step.
struct Traffic {
  double inside = 0;
  double between = 0;  ///< To other machines.
};

/// GPUs use NCCL's rings, and CPUs the relays of zero/comm/backends/host_group.h.
enum class Route { rings, relays };

/// Where all `parameters` train, and ranks are numbered machine by machine, and no group has a part
/// of one machine beside a part of another. At stage 3, every weight counts as gathered in each
/// forward and each backward.
Traffic estimate_traffic(const Settings& settings, int64_t parameters, int ranks,
                         int ranks_per_machine, Route route);

}  // namespace tessera::config
