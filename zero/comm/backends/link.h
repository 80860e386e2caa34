#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

// What the ways of moving bytes between ranks have in common.
namespace tessera::zero {

/// Collective. Returns every rank's message, in the order of the ranks.
using Share = std::function<std::vector<std::string>(const std::string&)>;

/// One buffer for each rank, most of them empty. An exchange cuts off what it has moved.
using Buffers = std::span<std::span<std::byte>>;

/// An exchange that makes no progress looks for trouble this often.
inline constexpr std::chrono::milliseconds kNap(100);
/// Is told after each such nap of a rank that it waits for, and may throw.
using OnNap = std::function<void(int awaited)>;

/// Thrown by an exchange that did not end.
struct LinkFailure {
  int peer = 0;
  bool silent = false;  ///< It is still there.
};

/// The last rank that has yet to send or, if none has, to receive. -1 once the buffers are used up.
inline int awaited_rank(Buffers sends, Buffers receives) {
  for (const Buffers buffers : {receives, sends}) {
    for (auto peer = static_cast<int>(buffers.size()); peer-- > 0;) {
      if (!buffers[peer].empty()) return peer;
    }
  }
  return -1;
}

}  // namespace tessera::zero
