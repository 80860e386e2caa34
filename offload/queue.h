#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

// Note [Order on a device]
// Work for an accelerator is issued on the host and runs later, in the order of its stream. Work
// for the CPU is done once it is issued. Code that uses only Fence and Queue is right for both.
namespace tessera::offload {

/// The end of some work. An empty one has passed. Waiting rethrows what the work threw.
class Fence {
 public:
  Fence() = default;
  /// The end of what this thread's current stream on `device` has been given so far.
  static Fence now(c10::Device device);

  /// Blocks until the work is done.
  void wait() const;
  /// Orders what this thread issues next for `device` after the work.
  void join(c10::Device device) const;
  bool passed() const;

 private:
  friend class Queue;
  using Event = std::shared_ptr<c10::Event>;
  static Event record(c10::Device device);

  std::shared_future<Event> issued_;
};

/// Runs work in order beside the caller's: on a stream of its own if the device has streams, and
/// issued from a thread of its own if asked. Work runs without autograd.
class Queue {
 public:
  enum class Issue { inline_, from_thread };

  Queue(c10::Device device, Issue issue);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  /// Waits for all its work.
  ~Queue();

  /// Once some work has thrown, later work is dropped and throws the same, until `finish`.
  Fence run(std::function<void()> work, std::vector<Fence> after = {});

  /// Joins all work so far for `device`, and throws the first failure since the last call.
  void finish(c10::Device device);

 private:
  Fence::Event execute(const std::function<void()>& work, const std::vector<Fence>& after);
  void serve();

  c10::Device device_;
  Issue issue_;
  std::optional<c10::Stream> stream_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> waiting_;
  Fence last_;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace tessera::offload
