#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "offload/lost_writes.h"
#include "offload/memory_tracker.h"
#include "offload/stream.h"
#include "offload/timeline.h"

namespace tessera::offload {

/// Equal host buffers, each made once and reused in turn. Thread-safe.
class BufferPool {
 public:
  /// It grows past `count` only while every buffer is out.
  BufferPool(std::function<at::Tensor()> make, int64_t count);

  /// Blocks until the buffer's last user is done, or has failed.
  at::Tensor take();
  void give_back(at::Tensor buffer, Event free_after);

 private:
  std::function<at::Tensor()> make_;
  int64_t unmade_;
  std::mutex mutex_;
  std::deque<std::pair<at::Tensor, Event>> free_;
};

struct OffloadOptions {
  at::Device device = at::kCPU;  ///< Where the model computes.
  bool pin_memory = true;
  int64_t chunk_numel = 0;  ///< The most that moves between tiers in one piece.
  int64_t widest_element_bytes = sizeof(float);
  int64_t buffer_count = 4;
  /// That an update streams from swap files: at least the gradient, the master and two moments.
  int64_t arrays_per_chunk = 4;
  int threads = 1;
  bool synchronous = false;
  LogSink log = {};
  SpanSink spans = {};
};

/// What one engine's arrays share: the tracker, and the streams and buffers between the tiers.
class OffloadContext {
 public:
  explicit OffloadContext(OffloadOptions options);

  const OffloadOptions& options() const { return options_; }
  MemoryTracker& tracker() const { return *tracker_; }

  /// Host memory that the compute device will copy from or to.
  at::Tensor allocate_for_transfer(MemoryKind kind, at::ScalarType dtype, int64_t numel);

  /// Joins every transfer so far, and throws if one failed.
  void finish();
  /// Blocks until no transfer is on its way. Those that have failed then hold up no later one.
  void recover() noexcept;
  /// The same, and waits for the whole device. Call it before arrays are destroyed.
  void drain() noexcept;

  LostWrites& lost_writes() { return lost_writes_; }

 private:
  friend class Array;
  friend class Lease;

  Event transfer(Stream& stream, Lane lane, const char* what, int64_t bytes,
                 std::function<void()> work, std::vector<Event> after);
  /// A transfer on `writer_` that is noted if it is lost.
  Event write(const LostWrites::Target& target, const char* what, int64_t bytes,
              std::function<void()> work, std::vector<Event> after);
  /// Starts to copy `from`, as the current stream leaves it, to the host. It holds up no other
  /// work.
  Event download(const at::Tensor& to, const at::Tensor& from, std::vector<Event> after);

  OffloadOptions options_;
  std::shared_ptr<MemoryTracker> tracker_;
  std::atomic<int64_t> recoveries_ = 0;
  LostWrites lost_writes_;
  BufferPool transit_;
  BufferPool swap_;
  /// For work on `writer_` alone. A buffer of the others may be waiting for work queued behind it.
  BufferPool scratch_;
  Stream download_;
  Stream upload_;
  Stream reader_;
  Stream writer_;
};

}  // namespace tessera::offload
