#pragma once

#include "tessera/world.h"
#include "zero/comm/ranks.h"

namespace tessera {

struct WorldAccess {
  static zero::Ranks& ranks(const World& world) { return *world.ranks_; }
  static World connect(const zero::Rendezvous& rendezvous, std::optional<int> local_rank = {}) {
    return World(std::make_shared<zero::Ranks>(rendezvous, local_rank));
  }
};

}  // namespace tessera
