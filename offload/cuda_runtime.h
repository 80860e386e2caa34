#pragma once

#include <c10/core/Device.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <string>

// The CUDA runtime that LibTorch has loaded. Calling it by name takes no toolkit to build.
namespace tessera::offload {

/// Returns whether there is such a function, and it has succeeded.
template <class... Arguments>
bool cuda_call(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (function == nullptr) return false;
  if (function(arguments...) == 0) return true;
  // Otherwise LibTorch would report this failure as that of its next kernel.
  reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cudaGetLastError"))();
  return false;
}

/// For a helper thread, whose calls would otherwise spoil a graph that another thread is capturing.
inline void ignore_other_threads_captures() {
  int thread_local_capture = 1;
  cuda_call("cudaThreadExchangeStreamCaptureMode", &thread_local_capture);
}

// Note [CUDA at exit]
// An engine in a global is destroyed after the driver has gone, and after a static that c10 reads
// in each of its calls of CUDA, so not even a call that fails is safe. Destructors ask `has_gone`
// first. They never ask for the current stream, since thread-local variables go before all statics.
inline std::atomic<bool> cuda_has_gone = false;

/// Call it once CUDA is in use.
inline void notice_when_cuda_goes() {
  [[maybe_unused]] static const int registered = std::atexit([] { cuda_has_gone = true; });
}

inline bool has_gone(c10::Device device) { return device.is_cuda() && cuda_has_gone; }

/// Such as "0000:3B:00.0". Unlike its index, it names a GPU alike in all processes of a machine.
inline std::optional<std::string> pci_bus_id(c10::Device gpu) {
  std::array<char, 32> id{};
  if (!cuda_call("cudaDeviceGetPCIBusId", id.data(), static_cast<int>(id.size()),
                 static_cast<int>(gpu.index()))) {
    return {};
  }
  return id.data();
}

}  // namespace tessera::offload
