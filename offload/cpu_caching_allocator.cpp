#include "offload/cpu_caching_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "offload/host/arena.h"

namespace tessera::offload {
namespace {

/// malloc does well with smaller blocks.
constexpr size_t kLeastRecycledBytes = 32 << 10;
/// What only an unusual pass has needed goes back to the system within twice this many passes.
constexpr int64_t kPassesBetweenTrims = 64;

thread_local bool in_recycled_pass = false;

int64_t arena_capacity() {
#ifdef __SANITIZE_ADDRESS__
  return 0;  // The sanitizer sees no overflow inside an arena.
#else
  rlimit addresses{};
  if (getrlimit(RLIMIT_AS, &addresses) != 0 || addresses.rlim_cur != RLIM_INFINITY) return 0;
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
#endif
}

class RecyclingAllocator final : public c10::Allocator {
 public:
  static RecyclingAllocator& instance() {
    static auto* const allocator = new RecyclingAllocator;  // Tensors may outlive statics.
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (in_recycled_pass && bytes >= kLeastRecycledBytes && !c10::memoryProfilingEnabled()) {
      void* block = arena.allocate(static_cast<int64_t>(bytes));
      if (block != nullptr) return {block, block, &give_back, c10::kCPU};
    }
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  Arena arena{arena_capacity()};
  std::atomic<int64_t> recyclers = 0;
  std::atomic<int64_t> passes = 0;

 private:
  static void give_back(void* block) {
    RecyclingAllocator& self = instance();
    if (!self.arena.contains(block)) return c10::GetDefaultCPUAllocator()->raw_deallocate(block);
    self.arena.free(block, self.recyclers > 0 ? Arena::Pages::keep : Arena::Pages::release);
  }
};

}  // namespace

CpuCachingAllocator::CpuCachingAllocator() {
  RecyclingAllocator& allocator = RecyclingAllocator::instance();
  ++allocator.recyclers;
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(&allocator);
}

CpuCachingAllocator::~CpuCachingAllocator() {
  RecyclingAllocator& allocator = RecyclingAllocator::instance();
  --allocator.recyclers;
  allocator.arena.release();
}

int64_t CpuCachingAllocator::live_bytes() {
  return RecyclingAllocator::instance().arena.live_bytes();
}

CpuCachingAllocator::Pass::Pass(const CpuCachingAllocator* allocator)
    : outer_(std::exchange(in_recycled_pass, allocator != nullptr)) {}

CpuCachingAllocator::Pass::~Pass() {
  if (!std::exchange(in_recycled_pass, outer_) || outer_) return;
  RecyclingAllocator& allocator = RecyclingAllocator::instance();
  if (++allocator.passes % kPassesBetweenTrims == 0) allocator.arena.trim();
}

}  // namespace tessera::offload
