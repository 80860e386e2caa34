#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>

namespace tessera::offload {

/// Of an accelerator, as its driver sees it: LibTorch's cache and other programs count as in use.
struct DeviceMemory {
  static DeviceMemory of(c10::Device device) {
    const auto [free, total] =
        c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index());
    return {static_cast<int64_t>(free), static_cast<int64_t>(total)};
  }

  int64_t free = 0;
  int64_t total = 0;
};

/// Gives the driver what LibTorch has cached. It waits for the device.
inline void empty_cache(c10::Device device) {
  if (device.is_cpu()) return;
  const c10::DeviceGuard on_device(device);
  c10::getDeviceAllocator(device.type())->emptyCache();
}

/// Such as "1.5 GiB".
inline std::string size_text(int64_t bytes) {
  auto value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMG";
  for (; value >= 1024 && prefix[1] != '\0'; ++prefix) value /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << value << ' ' << *prefix << "iB";
  return text.str();
}

}  // namespace tessera::offload
