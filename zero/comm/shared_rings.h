#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tessera::zero {

/// Byte streams between the ranks of one machine, through memory that they share. The memory has no
/// name, so it ends with the last of them, and only processes of the same user can reach it.
class SharedRings {
 public:
  /// Each lane is for one thread of each rank.
  static constexpr int kLanes = 2;

  using Share = std::function<std::vector<std::string>(const std::string&)>;
  using Buffers = std::span<std::span<std::byte>>;

  /// Why an exchange did not end.
  struct Failure {
    int peer = 0;
    bool silent = false;  ///< It is still there.
  };

  /// Collective. Null on every rank unless all can reach the same memory. `share` returns every
  /// rank's message.
  static std::unique_ptr<SharedRings> connect(int rank, int size, const Share& share);

  SharedRings(int rank, int size);
  SharedRings(const SharedRings&) = delete;
  SharedRings& operator=(const SharedRings&) = delete;
  ~SharedRings();

  /// Sends and receives as much of one buffer for each rank as needs no waiting, and cuts that off
  /// the spans. Returns whether they are used up.
  bool advance(int lane, Buffers sends, Buffers receives);
  /// The same until they are. Throws `Failure`.
  void exchange(int lane, Buffers sends, Buffers receives, std::chrono::milliseconds timeout);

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
  std::array<size_t, kLanes> ring_bytes_ = {};
  size_t bells_bytes_;
  size_t total_bytes_;
  std::atomic<bool> left_ = false;
  int file_ = -1;
  std::byte* memory_ = nullptr;
};

}  // namespace tessera::zero
