// The CUDA runtime's devices and errors.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "tests/cuda_mock/mock.h"

namespace mock {
namespace {

constexpr int kMostDevices = 16;

std::atomic<bool> exiting = false;

/// All bytes of a device's UUID are equal, so that its first digits name it.
int uuid_byte(int physical) { return 0xa0 + physical; }

std::string uuid_text(int physical) {
  std::string text = "GPU";
  for (int byte = 0; byte < 16; ++byte) {
    if (byte == 0 || byte == 4 || byte == 6 || byte == 8 || byte == 10) text += '-';
    text += {'a', "0123456789abcdef"[physical]};
  }
  return text;
}

/// CUDA_VISIBLE_DEVICES lists numbers or the starts of UUIDs, up to the first that names no device.
std::vector<int> read_visible_devices() {
  std::vector<int> all(physical_device_count());
  for (int physical = 0; physical < std::ssize(all); ++physical) all[physical] = physical;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return all;
  std::vector<int> visible;
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const auto named = std::ranges::find_if(all, [&](int physical) {
      return entry == std::to_string(physical) ||
             (entry.size() > strlen("GPU-a") && uuid_text(physical).starts_with(entry));
    });
    if (named == all.end()) break;
    if (std::ranges::count(visible, *named) != 0) return {};
    visible.push_back(*named);
  }
  return visible;
}

const std::vector<int>& visible_devices() {
  static const auto* const visible = new std::vector<int>(read_visible_devices());
  return *visible;
}

bool exists(int device) { return device >= 0 && device < std::ssize(visible_devices()); }

}  // namespace

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

int physical_device_count() {
  return std::clamp<int64_t>(setting("MOCK_DEVICES", 1), 0, kMostDevices);
}

int physical_device(int device) { return exists(device) ? visible_devices()[device] : -1; }
size_t device_bytes() { return setting("MOCK_MEMORY_MIB", 81079) << 20; }
bool unloaded() { return exiting; }

cudaError_t refuse(const char* function, const char* problem, cudaError_t error) {
  complain(function, problem);
  return last_error = error;
}

}  // namespace mock

using namespace mock;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  // A real driver unloads in an exit handler, and fails the calls that come after it.
  [[maybe_unused]] static const bool registered =
      setting("MOCK_UNLOAD", 0) != 0 && atexit([] { exiting = true; }) == 0;
  answer(count, std::ssize(visible_devices()));
  return exists(0) ? cudaSuccess : last_error = cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  return unloaded() ? cudaErrorCudartUnloading : answer(device, current_device);
}

cudaError_t cudaSetDevice(int device) {
  if (unloaded()) return cudaErrorCudartUnloading;
  if (!exists(device)) return last_error = cudaErrorInvalidDevice;
  current_device = device;
  const Call call;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return last_error = cudaErrorInvalidDevice;
  cudaDeviceProp& p = *properties = {};
  snprintf(p.name, sizeof(p.name), "Mock H100 80GB");
  memset(p.uuid.bytes, uuid_byte(physical_device(device)), sizeof(p.uuid.bytes));
  p.pciBusID = physical_device(device) + 1;
  p.major = 9;
  p.totalGlobalMem = device_bytes();
  p.totalConstMem = 65536;
  p.l2CacheSize = 50 << 20;
  p.memoryBusWidth = 5120;
  p.unifiedAddressing = 1;
  p.warpSize = 32;
  p.multiProcessorCount = 132;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 49152;
  p.sharedMemPerBlockOptin = 232448;
  p.sharedMemPerMultiprocessor = 233472;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, 9);
    case cudaDevAttrMultiProcessorCount:
      return answer(value, 132);
    case cudaDevAttrWarpSize:
      return answer(value, 32);
    case cudaDevAttrMaxThreadsPerBlock:
      return answer(value, 1024);
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return answer(value, 2048);
    case cudaDevAttrMaxGridDimX:
      return answer(value, INT32_MAX);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return answer(value, 49152);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(value, 232448);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(value, 233472);
    default:
      return answer(value, 0);
  }
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  if (!exists(device)) return last_error = cudaErrorInvalidDevice;
  snprintf(id, length, "0000:%02X:00.0", physical_device(device) + 1);
  return cudaSuccess;
}

}  // extern "C"
