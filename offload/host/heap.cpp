#include "offload/host/heap.h"

#include <malloc.h>

#include <mutex>

#include "offload/host/limits.h"

namespace tessera::offload {
namespace {

constexpr int64_t kBytesBetweenLooks = 8 << 20;
constexpr int64_t kGrowthAllowed = 32 << 20;

}  // namespace

void trim_heap_after(int64_t bytes) {
  static std::mutex mutex;
  static int64_t freed = 0;
  static int64_t resident_after_trim = 0;
  const std::lock_guard lock(mutex);
  freed += bytes;
  if (freed < kBytesBetweenLooks) return;
  freed = 0;
  if (resident_bytes() <= resident_after_trim + kGrowthAllowed) return;
  malloc_trim(0);
  resident_after_trim = resident_bytes();
}

}  // namespace tessera::offload
