#include "zero/comm/rendezvous.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>
#include <vector>

#include "tessera/error.h"
#include "zero/comm/message.h"
#include "zero/comm/sockets.h"

// Note [The roll call]
// A store can outlive its ranks: torchrun keeps it across restarts, and a script may run one
// program after another. No variable tells these apart, since each of torchrun's nodes counts only
// its own restarts. So every rank posts a fresh name, and rank 0 answers under that name with the
// fresh name of this session, under which all else is kept. An answer to a stale name is never
// read.
namespace tessera::zero {
namespace {

constexpr auto kRollInterval = std::chrono::milliseconds(5);

using Clock = std::chrono::steady_clock;

std::string fresh_name() {
  std::random_device entropy;
  return std::to_string(uint64_t{entropy()} << 32 | entropy());
}

/// Rank 0 listens, and tells the others where, or why it cannot. Returns its socket.
std::optional<int> listen_and_broadcast(Rendezvous& rendezvous) {
  constexpr size_t kTextBytes = 1000;
  std::optional<int> listener;
  const auto close_unless_returned = c10::make_scope_exit([&] {
    if (listener) close(*listener);
  });
  std::string refusal;
  try {
    if (rendezvous.rank == 0) listener = listen_on(rendezvous.host, rendezvous.port);
  } catch (const UsageError& error) {
    refusal = error.what();
  }
  std::string message =
      pack(rendezvous.host.substr(0, kTextBytes), rendezvous.port, refusal.substr(0, kTextBytes));
  message.resize(3 * kTextBytes);
  rendezvous.broadcast(message.data(), message.size());
  unpack(message, rendezvous.host, rendezvous.port, refusal);
  if (!refusal.empty()) throw UsageError(refusal);
  return std::exchange(listener, std::nullopt);
}

c10::intrusive_ptr<c10d::Store> open_store(Rendezvous& rendezvous) {
  const BlockSigpipe quiet;
  c10d::TCPStoreOptions options;
  options.isServer = rendezvous.rank == 0 && !rendezvous.served_by_launcher;
  options.waitWorkers = false;
  options.timeout = rendezvous.timeout;
  if (rendezvous.broadcast) {
    options.masterListenFd = listen_and_broadcast(rendezvous);
  } else if (options.isServer) {
    options.masterListenFd = listen_on(rendezvous.host, rendezvous.port);
  }
  options.port = static_cast<uint16_t>(rendezvous.port);
  return c10::make_intrusive<c10d::PrefixStore>(
      "tessera/" + rendezvous.prefix,
      c10::make_intrusive<c10d::TCPStore>(rendezvous.host, options));
}

/// Rank 0's part. Returns the session's name.
std::string call_roll(c10d::Store& store, const Rendezvous& rendezvous) {
  std::string session = fresh_name();
  // Debian resolves a machine's own name to loopback, so only the others know its real address.
  std::string outer_address;
  const auto has_come = [&](int rank) {
    if (const std::string found = c10::str(session, "/found/", rank); store.check({found})) {
      const std::string address = store.get_to_str(found);
      if (!is_loopback(address)) outer_address = address;
      return true;
    }
    if (const std::string name = c10::str("name/", rank); store.check({name})) {
      store.set("answer/" + store.get_to_str(name), session);
    }
    return false;
  };
  std::vector<int> absent(rendezvous.size - 1);
  std::iota(absent.begin(), absent.end(), 1);
  const auto deadline = Clock::now() + rendezvous.timeout;
  for (std::erase_if(absent, has_come); !absent.empty(); std::erase_if(absent, has_come)) {
    if (Clock::now() >= deadline) {
      throw std::runtime_error(
          c10::str("rank ", absent[0], " has not come",
                   absent.size() > 1 ? c10::str(", nor have ", absent.size() - 1, " more") : ""));
    }
    std::this_thread::sleep_for(kRollInterval);
  }
  store.set(session + "/outer_address", outer_address);
  return session;
}

/// The part of every other rank. Returns the session's name, and may open `store` anew.
std::string answer_roll(c10::intrusive_ptr<c10d::Store>& store, Rendezvous& rendezvous) {
  const std::string name = fresh_name();
  const auto deadline = Clock::now() + rendezvous.timeout;
  std::string session;
  while (session.empty()) {
    try {
      store->set(c10::str("name/", rendezvous.rank), name);
      session = store->get_to_str("answer/" + name);
    } catch (const c10::DistNetworkError&) {
      // That may have been the store of a script's previous program, whose rank 0 ended last.
      if (rendezvous.served_by_launcher || rendezvous.broadcast || Clock::now() >= deadline) throw;
      store = open_store(rendezvous);
    }
  }
  store->set(c10::str(session, "/found/", rendezvous.rank), address_of(rendezvous.host));
  return session;
}

}  // namespace

Meeting meet(Rendezvous& rendezvous) {
  c10::intrusive_ptr<c10d::Store> store = open_store(rendezvous);
  const std::string session =
      rendezvous.rank == 0 ? call_roll(*store, rendezvous) : answer_roll(store, rendezvous);
  const std::string outer_address = store->get_to_str(session + "/outer_address");
  const std::string address = address_of(rendezvous.host);
  return {c10::make_intrusive<c10d::PrefixStore>(session, store),
          is_loopback(address) && !outer_address.empty() ? outer_address : address};
}

}  // namespace tessera::zero
