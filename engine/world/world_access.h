#pragma once

#include "tessera/world.h"
#include "zero/comm/ranks.h"

namespace tessera {

struct WorldAccess {
  /// Throws `UsageError` for a world that has been moved from.
  static zero::Ranks& ranks(const World& world);
  /// That of the engine whose `forward` is running on this thread, or null.
  static const World*& in_forward();
  static World connect(const zero::Rendezvous& rendezvous, std::optional<int> local_rank = {}) {
    return World(zero::make_for_this_process<zero::Ranks>(rendezvous, local_rank));
  }
};

}  // namespace tessera
