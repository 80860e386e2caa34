#include "offload/context.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

#include "offload/cuda_runtime.h"
#include "offload/host/pages.h"

namespace tessera::offload {
namespace {

std::function<at::Tensor()> chunk_maker(OffloadContext& context) {
  return [&context] {
    const int64_t bytes = context.options().chunk_numel * context.options().widest_element_bytes;
    at::Tensor buffer = context.allocate_for_transfer(MemoryKind::buffers, at::kByte, bytes);
    keep_out_of_forks(buffer.data_ptr(), bytes);
    return buffer;
  };
}

}  // namespace

BufferPool::BufferPool(std::function<at::Tensor()> make, int64_t count)
    : make_(std::move(make)), unmade_(count) {}

at::Tensor BufferPool::take() {
  std::unique_lock lock(mutex_);
  if (unmade_ > 0 || free_.empty()) {
    --unmade_;
    return make_();
  }
  const auto [buffer, free_after] = std::move(free_.front());
  free_.pop_front();
  lock.unlock();
  if (!free_after.has_failed()) free_after.wait();
  return buffer;
}

void BufferPool::give_back(at::Tensor buffer, Event free_after) {
  const std::lock_guard lock(mutex_);
  free_.emplace_back(std::move(buffer), std::move(free_after));
}

OffloadContext::OffloadContext(OffloadOptions options)
    : options_(std::move(options)),
      tracker_(std::make_shared<MemoryTracker>(options_.log)),
      transit_(chunk_maker(*this), options_.buffer_count),
      swap_(chunk_maker(*this), options_.buffer_count * options_.arrays_per_chunk),
      scratch_(chunk_maker(*this), 1),
      download_(options_.device, Stream::Issue::inline_),
      upload_(options_.device, Stream::Issue::inline_),
      reader_(at::kCPU, Stream::Issue::from_thread),
      writer_(at::kCPU, Stream::Issue::from_thread) {}

at::Tensor OffloadContext::allocate_for_transfer(MemoryKind kind, at::ScalarType dtype,
                                                 int64_t numel) {
  if (options_.device.is_cpu() || !options_.pin_memory) {
    return tracker_->allocate(kind, at::kCPU, dtype, numel);
  }
  return tracker_->allocate_pinned(kind, options_.device, dtype, numel);
}

Event OffloadContext::transfer(Stream& stream, Lane lane, const char* what, int64_t bytes,
                               std::function<void()> work, std::vector<Event> after) {
  const bool on_device = &stream == &download_ || &stream == &upload_;
  const auto traced = [=, this, work = std::move(work)] {
    timed(options_.spans, lane, what, {}, bytes, [&] {
      work();
      if (options_.synchronous && on_device) Event::now(options_.device).wait();
    });
  };
  Event done = stream.run(traced, std::move(after));
  if (options_.synchronous) done.wait();
  return done;
}

Event OffloadContext::write(const LostWrites::Target& target, const char* what, int64_t bytes,
                            std::function<void()> work, std::vector<Event> after) {
  return transfer(writer_, Lane::writes, what, bytes, lost_writes_.watch(target, std::move(work)),
                  std::move(after));
}

Event OffloadContext::download(const at::Tensor& to, const at::Tensor& from,
                               std::vector<Event> after) {
  if (from.is_cpu() || from.device() != options_.device) {
    for (const Event& event : after) event.wait();
    to.copy_(from);
    return {};
  }
  after.push_back(Event::now(from.device()));
  const auto copy = [&] { to.copy_(from, /*non_blocking=*/true); };
  return transfer(download_, Lane::reads, "download", static_cast<int64_t>(to.nbytes()), copy,
                  std::move(after));
}

void OffloadContext::finish() {
  try {
    for (Stream* stream : {&reader_, &writer_, &download_, &upload_}) {
      stream->finish(options_.device);
    }
  } catch (...) {
    recover();
    throw;
  }
}

void OffloadContext::recover() noexcept {
  for (Stream* stream : {&reader_, &writer_, &download_, &upload_}) {
    try {
      stream->finish(at::kCPU);
    } catch (const std::exception&) {
      // It was reported when it mattered, or no longer matters.
    }
  }
  ++recoveries_;
}

void OffloadContext::drain() noexcept {
  recover();
  const c10::Device device = options_.device;
  if (device.is_cpu() || has_gone(device)) return;  // See Note [CUDA at exit].
  try {
    const c10::DeviceGuard on_device(device);
    c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
  } catch (const std::exception&) {
    // Likewise.
  }
}

}  // namespace tessera::offload
