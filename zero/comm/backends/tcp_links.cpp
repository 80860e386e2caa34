#include "zero/comm/backends/tcp_links.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <random>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::zero {
namespace {

using Clock = std::chrono::steady_clock;

/// Connections that have not said whose they are. Past this many, the oldest is closed.
constexpr size_t kMostUngreeted = 256;
/// The system answers a call for any rank that is there, however busy.
constexpr std::chrono::milliseconds kDialPatience(30'000);

std::string own_address(const Meeting& meeting) {
  const char* variable = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string named = variable != nullptr ? variable : "";
  return named.empty() ? address_facing(meeting.address)
                       : address_of_interface(named.substr(0, named.find(',')));
}

/// Moves what it can without waiting. Returns whether that was anything.
bool pump_socket(int socket, int peer, bool sending, std::span<std::byte>& buffer) {
  if (buffer.empty()) return false;
  const ssize_t bytes =
      sending ? send(socket, buffer.data(), buffer.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
              : recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (bytes <= 0) throw LinkFailure{peer};
  buffer = buffer.subspan(bytes);
  return true;
}

}  // namespace

// Rank 0 makes one list of all addresses, so that the store serves each rank only once.
TcpLinks::TcpLinks(const Meeting& meeting, const Rendezvous& rendezvous)
    : rank_(rendezvous.rank), dial_patience_(std::min(rendezvous.timeout, kDialPatience)) {
  const std::string address = own_address(meeting);
  listener_ = Socket::listening_at(address);
  const auto key_of = [](int rank) { return "listens/" + std::to_string(rank); };
  meeting.store->set(key_of(rank_), pack(address, listener_.port()));
  if (rank_ != 0) {
    unpack(meeting.store->get_to_str("directory"), directory_);
    return;
  }
  std::random_device entropy;
  directory_.token = uint64_t{entropy()} << 32 | entropy();
  for (int rank = 0; rank < rendezvous.size; ++rank) {
    unpack(meeting.store->get_to_str(key_of(rank)), directory_.addresses.emplace_back(),
           directory_.ports.emplace_back());
  }
  meeting.store->set("directory", pack(directory_));
}

Socket TcpLinks::dial(int peer, int tag) const {
  Socket socket =
      Socket::connected_to(directory_.addresses[peer], directory_.ports[peer], dial_patience_);
  const Greeting greeting{directory_.token, rank_, tag};
  return socket.send_at_once(&greeting, sizeof(greeting)) ? std::move(socket) : Socket();
}

std::string TcpLinks::place_of(int peer) const {
  return directory_.addresses[peer] + " port " + std::to_string(directory_.ports[peer]);
}

void TcpLinks::accept_calls() {
  while (Socket socket = listener_.accept()) ungreeted_.push_back(std::move(socket));
  for (Socket& socket : ungreeted_) {
    Greeting greeting;
    if (!socket.receive_at_once(&greeting, sizeof(greeting))) continue;
    Socket greeted = std::move(socket);
    if (greeting.token != directory_.token) continue;
    if (greeting.tag == kWatchTag) {
      watch_calls_.emplace_back(greeting.rank, std::move(greeted));
    } else if (!left_) {
      connections_.try_emplace({greeting.tag, greeting.rank}, std::move(greeted));
    }
  }
  std::erase_if(ungreeted_, [](const Socket& socket) { return !socket; });
  if (ungreeted_.size() > kMostUngreeted) ungreeted_.erase(ungreeted_.begin());
}

std::vector<std::pair<int, Socket>> TcpLinks::take_watch_calls() {
  const std::lock_guard lock(mutex_);
  try {
    can_accept_ = true;
    accept_calls();
  } catch (const Error&) {
    can_accept_ = false;  // No file can be opened for now. An exchange that needs one reports that.
  }
  return std::exchange(watch_calls_, {});
}

std::vector<pollfd> TcpLinks::incoming() {
  const std::lock_guard lock(mutex_);
  if (!can_accept_) return {};
  std::vector<pollfd> sockets{{listener_.get(), POLLIN, 0}};
  for (const Socket& socket : ungreeted_) sockets.push_back({socket.get(), POLLIN, 0});
  return sockets;
}

int TcpLinks::connection(int peer, int tag) {
  std::unique_lock lock(mutex_);
  if (peer < rank_ && !connections_.contains({tag, peer})) accept_calls();
  if (const auto found = connections_.find({tag, peer}); found != connections_.end()) {
    return found->second.get();
  }
  if (peer < rank_) return -1;
  lock.unlock();
  Socket socket = dial(peer, tag);
  if (!socket) throw LinkFailure{peer};
  lock.lock();
  return (connections_[{tag, peer}] = std::move(socket)).get();
}

void TcpLinks::exchange(int tag, Buffers sends, Buffers receives, std::chrono::milliseconds timeout,
                        const OnNap& on_nap, const std::function<bool(int)>& is_there) {
  std::vector<std::pair<int, int>> peers;  // Each with its socket.
  for (int peer = 0; peer < std::ssize(sends); ++peer) {
    if (!sends[peer].empty() || !receives[peer].empty()) peers.emplace_back(peer, -1);
  }
  auto last_moved = Clock::now();
  auto last_nap = last_moved;
  int gone = -1;
  for (std::vector<pollfd> busy; !peers.empty(); busy.clear()) {
    bool moved = false;
    for (auto& [peer, socket] : peers) {
      if (socket < 0) socket = connection(peer, tag);
      // Only after another look, since a rank may have left behind all that was wanted of it.
      if (left_ || (socket < 0 && peer == gone)) throw LinkFailure{peer};
      if (socket < 0) continue;
      moved |= pump_socket(socket, peer, /*sending=*/true, sends[peer]);
      moved |= pump_socket(socket, peer, /*sending=*/false, receives[peer]);
      const int events =
          (sends[peer].empty() ? 0 : POLLOUT) | (receives[peer].empty() ? 0 : POLLIN);
      if (events != 0) busy.push_back({socket, static_cast<short>(events), 0});
    }
    std::erase_if(peers, [&](const auto& each) {
      return sends[each.first].empty() && receives[each.first].empty();
    });
    if (moved) last_moved = last_nap = Clock::now();
    if (peers.empty()) return;
    // Another thread may be the one that accepts a call.
    poll(busy.data(), busy.size(), busy.size() < peers.size() ? 2 : static_cast<int>(kNap.count()));
    if (Clock::now() - last_nap < kNap) continue;
    last_nap = Clock::now();
    if (poll(busy.data(), busy.size(), 0) > 0) continue;
    const int awaited = awaited_rank(sends, receives);
    on_nap(awaited);
    for (const auto& [peer, socket] : peers) {
      if (socket < 0 && !is_there(peer)) gone = peer;
    }
    if (last_nap - last_moved > timeout) throw LinkFailure{awaited, /*silent=*/true};
  }
}

void TcpLinks::release(int tag) {
  const std::lock_guard lock(mutex_);
  std::erase_if(connections_, [tag](const auto& each) { return each.first.first == tag; });
}

void TcpLinks::leave() {
  const std::lock_guard lock(mutex_);
  left_ = true;
  // Another thread may be using them, so they stay open.
  for (const auto& each : connections_) shutdown(each.second.get(), SHUT_RDWR);
}

}  // namespace tessera::zero
