#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <condition_variable>
#include <cstdint>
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
// for the CPU is done once it is issued. Code that uses only Event and Stream is right for both.
//
// Note [Staged work]
// Where every core computes, handing a short copy to another thread costs several times the copy:
// that thread gets a core only at the scheduler's next tick. So work that can stop where it would
// have to wait is *staged*: the caller's own thread advances it in passing, and completes it when
// it joins the event. The stream's thread steps in only if the caller stays away, so that nobody
// who depends on the work waits for long.
namespace tessera::offload {

class Stream;

enum class Patience { none, until_done };

/// The end of some work. An empty one has passed. Waiting rethrows what the work threw.
class Event {
 public:
  Event() = default;
  /// The end of what this thread's current stream on `device` has been given so far.
  static Event now(c10::Device device);

  /// Blocks until the work is done.
  void wait() const;
  /// Orders what this thread issues next for `device` after the work.
  void join(c10::Device device) const;
  bool passed() const;
  /// Blocks until the work has been given to its device, or has failed. It throws nothing.
  void wait_until_issued() const;
  /// Whether it has thrown by now.
  bool has_failed() const;

 private:
  friend class Stream;
  using Marker = std::shared_ptr<c10::Event>;
  static Marker record(c10::Device device);

  std::shared_future<Marker> issued_;
  Stream* stager_ = nullptr;  ///< Of staged work. It lives at least until that is issued.
  uint64_t ticket_ = 0;
};

/// Runs work in order beside the caller's: on a stream of its own if the device has streams, and
/// issued from a thread of its own if asked. Work runs without autograd.
class Stream {
 public:
  enum class Issue { inline_, from_thread };
  /// A GPU starts the kernels of an urgent stream before those that wait on others.
  enum class Priority { normal, urgent };

  Stream(c10::Device device, Issue issue, Priority priority = Priority::normal);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  /// Waits for all its work.
  ~Stream();

  /// Once some work has thrown, later work is dropped and throws the same, until `finish`.
  Event run(std::function<void()> work, std::vector<Event> after = {});
  /// The same, but `finish` waits for it only if other work has been queued behind it.
  Event run_in_background(std::function<void()> work);

  /// Returns whether it has finished, which it must if it has the patience.
  using Stages = std::function<bool(Patience)>;
  /// For a stream of the CPU that has a thread. See Note [Staged work].
  Event run_staged(Stages work);
  /// Advances staged work as far as it goes without waiting.
  void poll();
  /// The same before the caller goes away, leaving the rest to the thread at once.
  void hand_over();

  /// Joins all work so far for `device`, and throws the first failure since the last call.
  void finish(c10::Device device);

 private:
  friend class Event;
  struct Job {
    Stages work;
    bool staged = false;
    uint64_t ticket = 0;
    std::promise<Event::Marker> issued = {};
  };
  using Lock = std::unique_lock<std::mutex>;

  enum class Kind { ordinary, staged, background };

  Event enqueue(Stages work, Kind kind);
  bool advance(Job& job, Patience patience);
  /// Completes the jobs up to `ticket`, and advances the next. Does nothing if another thread is.
  void work_through(Lock& lock, uint64_t ticket);
  bool needs_thread() const;
  void serve();

  c10::Device device_;
  Issue issue_;
  std::optional<c10::Stream> stream_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> waiting_;
  uint64_t tickets_ = 0;
  uint64_t visits_ = 0;  ///< Of callers, to staged work.
  bool busy_ = false;
  bool handed_over_ = false;
  bool asleep_ = false;
  Event last_;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace tessera::offload
