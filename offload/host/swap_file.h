#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace tessera::offload {

/// Where to swap, and DeepSpeed's `aio` keys.
struct SwapOptions {
  std::filesystem::path folder;
  int64_t block_bytes = 1 << 20;  ///< Size of one request; rounded up to the alignment.
  int queue_depth = 8;            ///< Requests that each thread keeps in flight.
  int threads = 1;                ///< Threads that share one read or write.
  bool single_submit = false;     ///< One system call per request, not per batch.
  bool overlap_events = true;     ///< Refill the queue as requests end, not once it is empty.
};

/// What a SwapFile may ask of the system. Tests narrow it to reach the other paths.
struct SwapMeans {
  bool io_uring = true;
  bool direct = true;
  int64_t max_transfer_bytes = 1 << 30;  ///< A larger request is transferred short, then continued.
};

/// A file without a name: private to the process, and gone when that ends in any way.
///
/// Several threads may call it at once on different ranges. Any offset, size and address work;
/// multiples of kAlignment avoid a copy. A failure is a FileError, thrown once no request of that
/// call is in flight. Where the process may fork, pass memory that `keep_out_of_forks` has had.
class SwapFile {
 public:
  static constexpr int64_t kAlignment = 4096;

  /// Creates the folder if needed.
  explicit SwapFile(const SwapOptions& options, const SwapMeans& means = {});
  ~SwapFile();

  /// Allocates disk space that reads as zeros, and returns its aligned offset.
  int64_t reserve(int64_t bytes);

  /// Both block until the transfer is complete. The range must have been reserved.
  void read(int64_t offset, std::span<std::byte> into);
  void write(int64_t offset, std::span<const std::byte> from);

  /// The way in use, such as "io_uring, O_DIRECT".
  std::string describe() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tessera::offload
