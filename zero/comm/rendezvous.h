#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>

namespace c10d {
class Store;
}

namespace tessera::zero {

/// How a rank finds the others.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  std::string host = {};
  int port = 0;
  /// The launcher serves the store at that address. Otherwise rank 0 does.
  bool served_by_launcher = false;
  std::string prefix = {};
  /// If set, rank 0 picks the port, and one call of this copies its address to the other ranks.
  std::function<void(void* data, size_t bytes)> broadcast = {};
  std::chrono::milliseconds timeout = {};
  bool shared_memory = true;
};

struct Meeting {
  /// Starts empty, whatever earlier ranks have left with the same server.
  c10::intrusive_ptr<c10d::Store> store;
  /// Of rank 0's machine. It is on loopback only if every rank finds it there.
  std::string address;
  /// Whether all ranks are on one machine, and on one network of it.
  bool local = false;
};

/// Collective: waits for all ranks. Under a broadcast, `rendezvous` gets rank 0's host and port.
Meeting meet(Rendezvous& rendezvous);

}  // namespace tessera::zero
