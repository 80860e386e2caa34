#include "zero/comm/rendezvous.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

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
//
// Note [The lobby]
// A run on one machine should listen on loopback alone. But a broadcast goes one way, so rank 0
// cannot ask where the others are. It first opens only a store on loopback, the lobby, to which the
// ranks of its own machine come. If some have not come in a few seconds, all meet at a store that
// other machines can reach. Should those ranks turn out to be local and late, that is closed again.
namespace tessera::zero {
namespace {

constexpr auto kRollInterval = std::chrono::milliseconds(5);
constexpr auto kLobbyPatience = std::chrono::seconds(3);

using Clock = std::chrono::steady_clock;

std::string fresh_name() {
  std::random_device entropy;
  return std::to_string(uint64_t{entropy()} << 32 | entropy());
}

/// Serves it at `door`, if there is one.
c10::intrusive_ptr<c10d::Store> open_store(const Rendezvous& rendezvous, Door* door) {
  const BlockSigpipe quiet;
  c10d::TCPStoreOptions options;
  options.isServer = door != nullptr;
  options.waitWorkers = false;
  options.timeout = rendezvous.timeout;
  if (door != nullptr) options.masterListenFd = door->open();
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
  bool local = true;
  const std::string own_network = loopback_identity();
  const auto has_come = [&](int rank) {
    if (const std::string found = c10::str(session, "/found/", rank); store.check({found})) {
      std::string address;
      std::string network;
      unpack(store.get_to_str(found), address, network);
      if (!is_loopback(address)) outer_address = address;
      local &= network == own_network;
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
  store.set(session + "/place", pack(outer_address, local));
  return session;
}

/// The part of every other rank. Returns the session's name, and may open `store` anew.
std::string answer_roll(c10::intrusive_ptr<c10d::Store>& store, const Rendezvous& rendezvous) {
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
      store = open_store(rendezvous, nullptr);
    }
  }
  store->set(c10::str(session, "/found/", rendezvous.rank),
             pack(address_of(rendezvous.host), loopback_identity()));
  return session;
}

Meeting meet_at(c10::intrusive_ptr<c10d::Store> store, const Rendezvous& rendezvous) {
  const std::string session =
      rendezvous.rank == 0 ? call_roll(*store, rendezvous) : answer_roll(store, rendezvous);
  std::string outer_address;
  bool local = false;
  unpack(store->get_to_str(session + "/place"), outer_address, local);
  std::string address = local ? kLoopback : address_of(rendezvous.host);
  if (!local && is_loopback(address) && !outer_address.empty()) address = outer_address;
  return {c10::make_intrusive<c10d::PrefixStore>(session, store), address, local};
}

/// Whether all ranks come to the lobby in time. All that come get the same answer.
bool fills(c10d::Store& lobby, const Rendezvous& rendezvous) {
  int64_t present = lobby.add("present", 1);
  if (rendezvous.rank != 0) return lobby.get_to_str("full") == "yes";
  const auto deadline =
      Clock::now() + std::min<Clock::duration>(kLobbyPatience, rendezvous.timeout / 2);
  for (; present < rendezvous.size && Clock::now() < deadline; present = lobby.add("present", 0)) {
    std::this_thread::sleep_for(kRollInterval);
  }
  lobby.set("full", present == rendezvous.size ? "yes" : "no");
  return present == rendezvous.size;
}

/// See Note [The lobby].
Meeting meet_by_broadcast(Rendezvous& outer) {
  constexpr size_t kTextBytes = 1000;
  Rendezvous inner = outer;
  inner.host = kLoopback;
  std::optional<Door> outer_door;
  std::optional<Door> inner_door;
  std::string refusal;
  try {
    if (outer.rank == 0) {
      outer.port = outer_door.emplace(outer.host, 0).port();
      inner.port = inner_door.emplace(inner.host, 0).port();
    }
  } catch (const UsageError& error) {
    refusal = error.what();
  }
  std::string network = loopback_identity();
  std::string message = pack(outer.host.substr(0, kTextBytes), outer.port, inner.port, network,
                             refusal.substr(0, kTextBytes));
  message.resize(3 * kTextBytes);
  outer.broadcast(message.data(), message.size());
  unpack(message, outer.host, outer.port, inner.port, network, refusal);
  if (!refusal.empty()) throw UsageError(refusal);

  c10::intrusive_ptr<c10d::Store> lobby;
  if (network == loopback_identity()) {
    lobby = open_store(inner, inner_door ? &*inner_door : nullptr);
    if (fills(*lobby, inner)) return meet_at(lobby, inner);
  }
  Meeting wide = meet_at(open_store(outer, outer_door ? &*outer_door : nullptr), outer);
  if (wide.local) return meet_at(lobby, inner);
  return wide;
}

}  // namespace

Meeting meet(Rendezvous& rendezvous) {
  if (rendezvous.broadcast) return meet_by_broadcast(rendezvous);
  if (rendezvous.rank != 0 || rendezvous.served_by_launcher) {
    return meet_at(open_store(rendezvous, nullptr), rendezvous);
  }
  Door door(rendezvous.host, rendezvous.port);
  return meet_at(open_store(rendezvous, &door), rendezvous);
}

}  // namespace tessera::zero
