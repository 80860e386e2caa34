#include "offload/host_copy.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include <tuple>

#include "offload/cuda_runtime.h"
#include "offload/stream.h"

namespace tessera::offload {

struct HostCopy::Transfer {
  explicit Transfer(const at::Tensor& source) : device(source.device()) {
    const c10::DeviceGuard on_device(device);  // Pinning makes a context on the current one.
    values = at::empty(source.sizes(), at::dtype(source.dtype()).pinned_memory(device.is_cuda()));
    values.copy_(source.detach(), /*non_blocking=*/true);
    arrival = Event::now(device);
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  ~Transfer() {
    // See Note [CUDA at exit]. Until then, LibTorch keeps pinned memory for as long as a copy
    // needs.
    if (has_gone(device)) std::ignore = values.unsafeReleaseTensorImpl();
    if (device.is_cuda()) return;
    try {
      arrival.wait();
    } catch (const std::exception&) {
      // A device that has failed writes nothing more.
    }
  }

  at::Device device;
  at::Tensor values;
  Event arrival;
};

HostCopy::HostCopy(const at::Tensor& source) : transfer_(std::make_shared<Transfer>(source)) {}

bool HostCopy::has_arrived() const { return transfer_->arrival.passed(); }

const at::Tensor& HostCopy::get() const {
  if (!has_arrived()) transfer_->arrival.wait();
  return transfer_->values;
}

at::Tensor upload(const at::Tensor& values, at::Device device, at::ScalarType dtype) {
  const bool plain = values.layout() == at::kStrided && !values.is_nested() &&
                     !values.is_quantized() && !values.requires_grad();
  if (!device.is_cuda() || !values.is_cpu() || !plain) return values.to(device, dtype);
  const c10::DeviceGuard on_device(device);
  // Even if `values` are pinned: their owner does not know how long the copy takes.
  const at::Tensor pinned = at::empty_like(values, at::dtype(dtype).pinned_memory(true));
  return pinned.copy_(values).to(device, dtype, /*non_blocking=*/true);
}

}  // namespace tessera::offload
