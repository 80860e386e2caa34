#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "offload/host/swap_file.h"

namespace tessera::offload {

enum class IoDirection { kRead, kWrite };

/// A range of a file, and the memory that it moves to or from.
struct IoRange {
  IoDirection direction = IoDirection::kRead;
  int64_t offset = 0;
  std::byte* data = nullptr;
  int64_t bytes = 0;

  IoRange slice(int64_t start, int64_t count) const {
    return {direction, offset + start, data + start, count};
  }
};

/// Moves ranges of a file as many block-sized requests at once: through io_uring, or else through
/// one thread per request. Concurrent calls do not wait for each other.
class BlockIo {
 public:
  BlockIo(SwapOptions options, const SwapMeans& means);
  ~BlockIo();

  bool uses_io_uring() const { return uses_io_uring_; }

  /// Returns 0 or the first errno, with no request left in flight.
  [[nodiscard]] int move(int fd, const IoRange& range);

 private:
  class Job;
  class Ring;

  void work_on(Job& job);
  std::unique_ptr<Ring> take_ring();

  SwapOptions options_;
  int64_t max_transfer_bytes_;
  bool uses_io_uring_ = false;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Ring>> idle_rings_;
};

}  // namespace tessera::offload
