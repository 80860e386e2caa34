#include "offload/pinning.h"

#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include <array>
#include <exception>

#include "offload/host/limits.h"

namespace tessera::offload {
namespace {

/// Calls the CUDA runtime that LibTorch has loaded, which takes no toolkit to build.
template <class... Arguments>
bool cuda_call(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (function == nullptr) return false;
  if (function(arguments...) == 0) return true;
  // Otherwise LibTorch would report this failure as that of its next kernel.
  reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cudaGetLastError"))();
  return false;
}

}  // namespace

PinnedPages::PinnedPages(int64_t bytes, c10::Device accelerator)
    : pages_(bytes), accelerator_(accelerator) {
  if (!accelerator.is_cuda() || size() == 0) {
    locked_ = pages_.lock();
    return;
  }
  const c10::DeviceGuard on_device(accelerator);
  std::array<char, 32> bus{};
  if (cuda_call("cudaDeviceGetPCIBusId", bus.data(), static_cast<int>(bus.size()),
                static_cast<int>(accelerator.index()))) {
    if (const auto node = numa_node_of_pci(bus.data())) pages_.prefer_node(*node);
  }
  locked_ = cuda_call("cudaHostRegister", static_cast<void*>(data()), static_cast<size_t>(size()),
                      /*flags=*/0U);
}

PinnedPages::~PinnedPages() {
  if (!accelerator_.is_cuda() || !locked_ || size() == 0) return;
  try {
    const c10::DeviceGuard on_device(accelerator_);  // See Note [The device of a thread].
    cuda_call("cudaDeviceSynchronize");
    cuda_call("cudaHostUnregister", static_cast<void*>(data()));
  } catch (const std::exception&) {
    // The device has failed, or has gone at exit.
  }
}

}  // namespace tessera::offload
