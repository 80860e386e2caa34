#pragma once

#include <string>

#include "zero/comm/mesh.h"

namespace tessera::zero {

struct Meeting {
  /// Starts empty, whatever earlier ranks have left with the same server.
  c10::intrusive_ptr<c10d::Store> store;
  /// Of rank 0's machine. It is on loopback only if every rank found it there.
  std::string address;
};

/// Collective: waits for all ranks. Under a broadcast, `rendezvous` gets rank 0's host and port.
Meeting meet(Rendezvous& rendezvous);

}  // namespace tessera::zero
