#pragma once

#include "tessera/world.h"
#include "zero/comm/ranks.h"

namespace tessera {

struct WorldAccess {
  /// Throws `UsageError` for a world that has been moved from.
  static zero::Ranks& ranks(const World& world);
  static World connect(const zero::Rendezvous& rendezvous, std::optional<int> local_rank = {}) {
    return World(std::make_shared<zero::Ranks>(rendezvous, local_rank));
  }
};

}  // namespace tessera
