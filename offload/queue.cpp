#include "offload/queue.h"

#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <utility>

namespace tessera::offload {

Fence::Event Fence::record(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

Fence Fence::now(c10::Device device) {
  Fence fence;
  if (device.is_cpu()) return fence;
  std::promise<Event> issued;
  issued.set_value(record(device));
  fence.issued_ = issued.get_future();
  return fence;
}

void Fence::wait() const { join(c10::kCPU); }

void Fence::join(c10::Device device) const {
  if (!issued_.valid()) return;
  const Event& event = issued_.get();
  if (!event) return;
  if (device.type() == event->device_type()) {
    event->block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  } else {
    event->synchronize();
  }
}

bool Fence::passed() const {
  if (!issued_.valid()) return true;
  if (issued_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  const Event& event = issued_.get();
  return !event || event->query();
}

Queue::Queue(c10::Device device, Issue issue) : device_(device), issue_(issue) {
  if (!device.is_cpu()) stream_ = c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

Queue::~Queue() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
  try {
    if (stream_) stream_->synchronize();
  } catch (const std::exception&) {
    // A device that has failed, or has gone at exit, runs nothing more.
  }
}

Fence Queue::run(std::function<void()> work, std::vector<Fence> after) {
  auto issued = std::make_shared<std::promise<Fence::Event>>();
  Fence fence;
  fence.issued_ = issued->get_future();
  auto task = [this, issued, work = std::move(work), after = std::move(after)]() mutable {
    try {
      // What the work holds must be gone by the time that its fence passes.
      const Fence::Event event = execute(std::exchange(work, nullptr), after);
      issued->set_value(event);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
      issued->set_exception(failure_);
    }
  };
  std::unique_lock lock(mutex_);
  last_ = fence;
  if (issue_ == Issue::inline_) {
    lock.unlock();
    task();
  } else {
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    waiting_.emplace_back(std::move(task));
    wake_.notify_one();
  }
  return fence;
}

void Queue::finish(c10::Device device) {
  const auto forget_failure = c10::make_scope_exit([this] {
    const std::lock_guard lock(mutex_);
    if (std::exchange(failure_, nullptr)) last_ = {};
  });
  std::unique_lock lock(mutex_);
  const Fence last = last_;
  lock.unlock();
  last.join(device);
}

Fence::Event Queue::execute(const std::function<void()>& work, const std::vector<Fence>& after) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }
  const c10::OptionalStreamGuard on_stream(stream_);
  const c10::NoGradGuard no_grad;
  for (const Fence& fence : after) fence.join(device_);
  work();
  return Fence::record(device_);
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return closing_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    const std::function<void()> task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

}  // namespace tessera::offload
