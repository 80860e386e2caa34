#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <cstdint>

/// A simulated accelerator on LibTorch's PrivateUse1 device. It computes with the CPU's kernels,
/// and runs its streams in the most awkward order that the rules allow, so that a missing wait or
/// a buffer reused too soon gives wrong numbers on every run. Any thread may use it.
///
/// Queued on the current stream: copies, fills, in-place and out= operators, and the functional
/// operators that LibTorch builds from those (arithmetic, products, activations, softmax, sums).
/// The others (normalisation, convolution, embedding, mse, random numbers, item) first run their
/// own stream, and no other, to its end. Their results still arrive in stream order.
///
/// It catches:
/// - a read that does not wait for its writer, and a write that does not wait for a reader;
/// - host memory touched while a non-blocking copy is in flight. Such a copy neither stages the
///   memory nor keeps it alive, pinned or not;
/// - memory freed while another stream uses it, and new memory used on another stream without a
///   wait for the allocating one: both are filled with NaNs in the allocating stream's order. Like
///   CUDA's, recordDataPtrOnStream ignores a DataPtr that has somebody else's deleter;
/// - operators on mixed devices, and tensors that leave their allocation: both throw;
/// - host code that follows a device pointer: that is a segmentation fault.
///
/// It misses a race whose loser was already forced to run, such as by one of the operators above
/// that cannot be queued, and races between host threads. It has no autocast. It is stricter than
/// CUDA in one way: a blocking copy to the device frees its source at once, but stays queued.
/// An error in queued work is thrown by the call that forces it.
namespace tessera::testing {

enum class StreamOrder {
  /// Work runs only when the host waits for it, or for work that waits for it. Polling an event or
  /// a stream a few times counts as waiting. Exposes reading too soon.
  late,
  /// Side streams run at once, forcing only what they wait for, and the default stream stays late.
  /// Exposes overwriting too soon.
  early,
};

/// The first call makes this device LibTorch's accelerator, so a process cannot also train on a
/// GPU.
c10::Device simulated_device();

/// Finishes all queued work, then changes the order. It starts as `late`.
void set_stream_order(StreamOrder order);

/// While it lives, the device has room for so many more bytes, and then throws `OutOfMemoryError`.
/// As on a GPU, freed memory counts as free only once the allocator's cache has been emptied.
class SimulatedRoom {
 public:
  explicit SimulatedRoom(int64_t bytes);
  SimulatedRoom(const SimulatedRoom&) = delete;
  SimulatedRoom& operator=(const SimulatedRoom&) = delete;
  ~SimulatedRoom();
};

/// While it lives, the thread that runs overlapped updates sleeps before each piece of its work. A
/// `delay` of `kUntilReleased` stops it there instead.
class SlowUpdates {
 public:
  static constexpr std::chrono::milliseconds kUntilReleased = std::chrono::minutes(1);

  explicit SlowUpdates(std::chrono::milliseconds delay);
  SlowUpdates(const SlowUpdates&) = delete;
  SlowUpdates& operator=(const SlowUpdates&) = delete;
  ~SlowUpdates();
};

/// All but `live_bytes` only grow: compare two readings.
struct SimulatedCounters {
  int64_t live_bytes = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  int64_t device_synchronizations = 0;
};

SimulatedCounters simulated_counters();

}  // namespace tessera::testing
