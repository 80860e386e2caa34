#include "offload/memory_tracker.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include "offload/host/pages.h"
#include "offload/pinning.h"

namespace tessera::offload {
namespace {

int64_t bytes_of(at::ScalarType dtype, int64_t numel) {
  return numel * static_cast<int64_t>(c10::elementSize(dtype));
}

}  // namespace

at::Tensor MemoryTracker::allocate(MemoryKind kind, at::Device device, at::ScalarType dtype,
                                   int64_t numel) {
  const at::TensorOptions options = at::dtype(dtype).device(device);
  if (device.is_cpu()) {
    const auto pages = std::make_shared<Pages>(bytes_of(dtype, numel));
    return adopt(kind, pages->data(), options, numel, pages, 0);
  }
  const auto owner = std::make_shared<at::Tensor>(at::zeros({numel}, options));
  return adopt(kind, owner->data_ptr(), options, numel, owner, 0);
}

at::Tensor MemoryTracker::allocate_pinned(MemoryKind kind, at::Device accelerator,
                                          at::ScalarType dtype, int64_t numel) {
  const auto pages = std::make_shared<PinnedPages>(bytes_of(dtype, numel), accelerator);
  if (!pages->locked()) {
    std::call_once(lock_refused_, [this] {
      log_(LogLevel::notice,
           "some offloaded memory could not be pinned, so its transfers will be slower; raise the "
           "limit on locked memory (ulimit -l)");
    });
  }
  return adopt(kind, pages->data(), at::dtype(dtype), numel, pages,
               pages->locked() ? pages->size() : 0);
}

at::Tensor MemoryTracker::adopt(MemoryKind kind, void* data, const at::TensorOptions& options,
                                int64_t numel, std::shared_ptr<void> owner, int64_t pinned_bytes) {
  const int64_t bytes = bytes_of(options.dtype().toScalarType(), numel);
  const auto account = [self = shared_from_this(), kind, tier = tier_of(options.device()), bytes,
                        pinned_bytes](int64_t sign) {
    self->count(kind, tier, sign * bytes);
    const std::lock_guard lock(self->mutex_);
    self->report_.pinned_bytes += sign * pinned_bytes;
  };
  account(1);
  // A buffer that is first needed during inference serves training later.
  const c10::InferenceMode ordinary_tensor(false);
  return at::for_blob(data, {numel})
      .deleter([account, owner = std::move(owner)](void* /*data*/) { account(-1); })
      .options(options)
      .target_device(options.device())
      .make_tensor();
}

void MemoryTracker::count(MemoryKind kind, MemoryTier tier, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  MemoryUse& use = report_.use.at(static_cast<size_t>(kind)).at(static_cast<size_t>(tier));
  use.bytes += bytes;
  use.peak_bytes = std::max(use.peak_bytes, use.bytes);
}

MemoryReport MemoryTracker::report() const {
  const std::lock_guard lock(mutex_);
  return report_;
}

}  // namespace tessera::offload
