#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "zero/comm/backends/link.h"

namespace tessera::zero {

/// Byte streams between the ranks of one machine, through memory that they share. The memory has no
/// name, so it ends with the last of them, and only processes of the same user can reach it.
class SharedRings {
 public:
  /// Each lane is for one thread of each rank.
  static constexpr int kLanes = 2;

  /// A core that has gone idle is slow to return, so a rank that has one to itself keeps it busy.
  enum class Waiting { spins_first, sleeps };

  /// Collective. Null on every rank unless all can reach the same memory, each from a process of
  /// its own.
  static std::unique_ptr<SharedRings> connect(int rank, int size, Waiting waiting,
                                              const Share& share);

  SharedRings(int rank, int size, Waiting waiting);
  SharedRings(const SharedRings&) = delete;
  SharedRings& operator=(const SharedRings&) = delete;
  ~SharedRings();

  /// Sends and receives as much of one buffer for each rank as needs no waiting, and cuts that off
  /// the spans. Returns whether they are used up.
  bool advance(int lane, Buffers sends, Buffers receives);
  /// The same until they are. Throws `LinkFailure`.
  void exchange(int lane, Buffers sends, Buffers receives, std::chrono::milliseconds timeout,
                const OnNap& on_nap);

  /// Of the rings that this rank writes or reads.
  int64_t bytes() const;

  /// From now on, whoever waits for this rank fails.
  void leave();

 private:
  struct Bell;
  struct Ring;

  std::string create();
  bool attach(const std::string& address);
  Bell& bell(int lane, int rank) const;
  Ring& ring(int lane, int from, int to) const;
  bool pump(int lane, int peer, bool sending, std::span<std::byte>& buffer);
  bool pump_all(int lane, Buffers sends, Buffers receives);
  size_t lane_bytes(int lane) const;
  bool is_there(int rank) const;

  int rank_;
  int size_;
  std::chrono::milliseconds vigil_;
  std::array<size_t, kLanes> ring_bytes_ = {};
  size_t bells_bytes_;
  size_t total_bytes_;
  std::atomic<bool> left_ = false;
  int file_ = -1;
  std::byte* memory_ = nullptr;
};

}  // namespace tessera::zero
