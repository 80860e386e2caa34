#include "offload/pinning.h"

#include <c10/core/DeviceGuard.h>

#include <exception>

#include "offload/cuda_runtime.h"
#include "offload/host/limits.h"

namespace tessera::offload {

PinnedPages::PinnedPages(int64_t bytes, c10::Device accelerator)
    : pages_(bytes), accelerator_(accelerator) {
  if (!accelerator.is_cuda() || size() == 0) {
    locked_ = pages_.lock();
    return;
  }
  const c10::DeviceGuard on_device(accelerator);
  if (const auto bus = pci_bus_id(accelerator)) {
    if (const auto node = numa_node_of_pci(*bus)) pages_.prefer_node(*node);
  }
  locked_ = cuda_call("cudaHostRegister", static_cast<void*>(data()), static_cast<size_t>(size()),
                      /*flags=*/0U);
}

PinnedPages::~PinnedPages() {
  if (!accelerator_.is_cuda() || has_gone(accelerator_) || !locked_ || size() == 0) return;
  try {
    const c10::DeviceGuard on_device(accelerator_);  // See Note [The device of a thread].
    cuda_call("cudaDeviceSynchronize");
    cuda_call("cudaHostUnregister", static_cast<void*>(data()));
  } catch (const std::exception&) {
    // The device has failed.
  }
}

}  // namespace tessera::offload
