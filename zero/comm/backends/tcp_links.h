#pragma once

#include <poll.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "zero/comm/backends/link.h"
#include "zero/comm/rendezvous.h"
#include "zero/comm/sockets.h"

namespace tessera::zero {

/// Byte streams to other ranks over TCP, one for each rank and tag. Each is connected when it is
/// first used, by the lower of its two ranks. Threads may use different tags at the same time.
class TcpLinks {
 public:
  /// Connections under this tag are the `RankWatch`'s, and either end may make one.
  static constexpr int kWatchTag = -1;

  /// Collective.
  TcpLinks(const Meeting& meeting, const Rendezvous& rendezvous);

  /// This rank's own, in numbers.
  const std::string& address() const { return directory_.addresses[rank_]; }

  /// Moves all of the buffers. A rank that has yet to connect is lost unless it `is_there`. Throws
  /// `LinkFailure`.
  void exchange(int tag, Buffers sends, Buffers receives, std::chrono::milliseconds timeout,
                const OnNap& on_nap, const std::function<bool(int)>& is_there);
  /// Closes the connections of a tag that is not used again.
  void release(int tag);
  /// From now on, whoever waits for this rank on a connection fails, and so does every exchange.
  void leave();

  /// Not open if the rank refuses it, or does not answer in time.
  Socket dial(int peer, int tag) const;
  /// Its address and port.
  std::string place_of(int peer) const;
  /// Those that other ranks have made under `kWatchTag` since the last call, each with its rank. It
  /// does not throw.
  std::vector<std::pair<int, Socket>> take_watch_calls();
  /// What to poll for further calls.
  std::vector<pollfd> incoming();

 private:
  /// Where all ranks listen. Only they know the token, so no stray connection is taken for theirs.
  struct Directory {
    static auto fields(auto& self) { return std::tie(self.token, self.addresses, self.ports); }

    uint64_t token = 0;
    std::vector<std::string> addresses;
    std::vector<int> ports;
  };
  /// The first bytes of a connection.
  struct Greeting {
    uint64_t token = 0;
    int32_t rank = 0;
    int32_t tag = 0;
  };

  void accept_calls();
  /// -1 while that rank has not called.
  int connection(int peer, int tag);

  int rank_;
  std::chrono::milliseconds dial_patience_;
  Socket listener_;
  Directory directory_;
  std::atomic<bool> left_ = false;
  std::mutex mutex_;
  bool can_accept_ = true;
  std::vector<Socket> ungreeted_;
  std::map<std::pair<int, int>, Socket> connections_;  ///< By tag and rank.
  std::vector<std::pair<int, Socket>> watch_calls_;
};

}  // namespace tessera::zero
