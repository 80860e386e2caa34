#include "offload/stream.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <utility>

#include "offload/cuda_runtime.h"
#include "tessera/error.h"

// Note [The device of a thread]
// A new thread's current device is GPU 0. Around its calls on an event, c10 selects the event's
// device and then the earlier one again, and selecting a GPU creates a context on it: every rank
// would take memory on GPU 0, or fail where that is exclusive. A DeviceGuard goes back without
// creating one, so each use of an event, on whatever thread, is inside one.
namespace tessera::offload {
namespace {

/// The thread takes over staged work that no caller has visited for this long.
constexpr std::chrono::milliseconds kCallersAbsence(20);

void destroy_event(c10::Event* event) noexcept {
  if (has_gone(event->device())) return;  // See Note [CUDA at exit].
  c10::OptionalDeviceGuard on_device;
  try {
    if (event->was_marked_for_recording()) on_device.reset_device(event->device());
  } catch (const std::exception&) {
    return;  // The device has failed, and c10 would print four warnings.
  }
  delete event;
}

thread_local bool is_new_helper = false;

/// For the guard around each use of an event.
c10::Device still_there(c10::Device device) {
  if (has_gone(device)) throw Error("the GPU cannot be used, since this process is exiting");
  if (device.is_cuda() && std::exchange(is_new_helper, false)) ignore_other_threads_captures();
  return device;
}

}  // namespace

Event::Marker Event::record(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  const c10::DeviceGuard on_device(still_there(device));  // See Note [The device of a thread].
  Marker event(new c10::Event(device.type()), destroy_event);
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

Event Event::now(c10::Device device) {
  Event event;
  if (device.is_cpu()) return event;
  std::promise<Marker> issued;
  issued.set_value(record(device));
  event.issued_ = issued.get_future();
  return event;
}

void Event::wait() const { join(c10::kCPU); }

void Event::join(c10::Device device) const {
  if (!issued_.valid()) return;
  if (stager_ != nullptr && !passed()) {
    Stream::Lock lock(stager_->mutex_);
    stager_->work_through(lock, ticket_);
  }
  const Marker& event = issued_.get();
  if (!event) return;
  const bool on_stream = device.type() == event->device_type();
  const c10::DeviceGuard on_device(still_there(on_stream ? device : event->device()));
  if (on_stream) {
    event->block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  } else {
    event->synchronize();
  }
}

bool Event::passed() const {
  if (!issued_.valid()) return true;
  if (issued_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  const Marker& event = issued_.get();
  if (!event) return true;
  const c10::DeviceGuard on_device(still_there(event->device()));
  return event->query();
}

void Event::wait_until_issued() const {
  if (issued_.valid()) issued_.wait();
}

bool Event::has_failed() const {
  if (!issued_.valid() || issued_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return false;
  }
  try {
    issued_.get();
    return false;
  } catch (...) {
    return true;
  }
}

Stream::Stream(c10::Device device, Issue issue, Priority priority)
    : device_(device), issue_(issue) {
  if (device.is_cpu()) return;
  stream_ = c10::impl::VirtualGuardImpl(device.type())
                .getNewStream(device, priority == Priority::urgent ? -1 : 0);
  if (device.is_cuda()) notice_when_cuda_goes();
}

Stream::~Stream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
  try {
    if (stream_ && !has_gone(device_)) stream_->synchronize();
  } catch (const std::exception&) {
    // A device that has failed runs nothing more.
  }
}

Event Stream::run(std::function<void()> work, std::vector<Event> after) {
  auto whole = [this, work = std::move(work), after = std::move(after)](Patience /*patience*/) {
    for (const Event& event : after) event.join(device_);
    work();
    return true;
  };
  return enqueue(std::move(whole), Kind::ordinary);
}

Event Stream::run_in_background(std::function<void()> work) {
  auto whole = [work = std::move(work)](Patience /*patience*/) {
    work();
    return true;
  };
  return enqueue(std::move(whole), Kind::background);
}

Event Stream::run_staged(Stages work) { return enqueue(std::move(work), Kind::staged); }

Event Stream::enqueue(Stages work, Kind kind) {
  const bool staged = kind == Kind::staged;
  Lock lock(mutex_);
  // First, since it may throw.
  if (issue_ == Issue::from_thread && !thread_.joinable())
    thread_ = std::thread([this] { serve(); });
  Job job{std::move(work), staged, ++tickets_};
  Event event;
  event.issued_ = job.issued.get_future();
  event.stager_ = staged ? this : nullptr;
  event.ticket_ = job.ticket;
  if (kind != Kind::background) last_ = event;
  if (issue_ == Issue::inline_) {
    lock.unlock();
    advance(job, Patience::until_done);
    return event;
  }
  waiting_.push_back(std::move(job));
  // Whoever waits for ordinary work does not help with the staged work before it.
  handed_over_ |= !staged;
  if (staged) work_through(lock, 0);
  if (asleep_ || needs_thread()) wake_.notify_one();
  return event;
}

void Stream::poll() {
  Lock lock(mutex_);
  work_through(lock, 0);
}

void Stream::hand_over() {
  Lock lock(mutex_);
  handed_over_ = true;
  work_through(lock, 0);
}

void Stream::finish(c10::Device device) {
  const auto forget_failure = c10::make_scope_exit([this] {
    const std::lock_guard lock(mutex_);
    if (std::exchange(failure_, nullptr)) last_ = {};
  });
  std::unique_lock lock(mutex_);
  const Event last = last_;
  lock.unlock();
  last.join(device);
}

bool Stream::advance(Job& job, Patience patience) {
  try {
    {
      const std::lock_guard lock(mutex_);
      if (failure_) std::rethrow_exception(failure_);
    }
    // Once its event passes, the process may exit. By then this thread must have let go of what the
    // work holds, and have made its last call to the device's runtime.
    Event::Marker event;
    {
      const c10::OptionalStreamGuard on_stream(stream_);
      const c10::NoGradGuard no_grad;
      if (!job.work(patience)) return false;
      event = Event::record(device_);
      job.work = nullptr;
    }
    job.issued.set_value(std::move(event));
  } catch (...) {
    job.work = nullptr;
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
    job.issued.set_exception(failure_);
  }
  return true;
}

void Stream::work_through(Lock& lock, uint64_t ticket) {
  if (std::exchange(busy_, true)) return;
  ++visits_;
  while (!waiting_.empty()) {
    Job& job = waiting_.front();
    // A caller that waits for staged work also does the ordinary work before it.
    if (job.ticket > ticket && !job.staged) break;
    lock.unlock();
    const bool done = advance(job, job.ticket <= ticket ? Patience::until_done : Patience::none);
    lock.lock();
    if (!done) break;
    waiting_.pop_front();
  }
  busy_ = false;
  handed_over_ &= !waiting_.empty();
  if (needs_thread()) wake_.notify_one();
}

bool Stream::needs_thread() const {
  return !busy_ && (closing_ || (handed_over_ && !waiting_.empty()));
}

void Stream::serve() {
  is_new_helper = true;
  Lock lock(mutex_);
  while (!closing_ || !waiting_.empty()) {
    const uint64_t visits = visits_;
    const bool called = wake_.wait_for(lock, kCallersAbsence, [this] { return needs_thread(); });
    if (!called && (busy_ || visits != visits_)) continue;
    work_through(lock, UINT64_MAX);
    if (called) continue;
    asleep_ = true;
    wake_.wait(lock, [this] { return closing_ || !waiting_.empty(); });
    asleep_ = false;
  }
}

}  // namespace tessera::offload
