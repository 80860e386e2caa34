#include "offload/host/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "offload/host/align.h"

namespace tessera::offload {
namespace {

/// After each block, so that equal powers of two do not all fall into the same sets of the cache.
constexpr int64_t kStaggerBytes = 5 * Arena::kAlignment;

/// Such a block may miss the holes only by bad luck, as in a first pass, whose order differs from
/// later ones. So when it makes the arena grow, they give up their pages, and later it does too.
constexpr int64_t kLargeBlockBytes = 32 << 20;

}  // namespace

Arena::Arena(int64_t capacity) {
  capacity = align_down(capacity, kHugePageBytes);
  if (capacity <= 0) return;
  void* mapped =
      mmap(nullptr, capacity + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return;
  const int64_t skipped = kHugePageBytes - misalignment(mapped, kHugePageBytes);
  base_ = static_cast<std::byte*>(mapped) + skipped;
  munmap(mapped, skipped);
  if (skipped < kHugePageBytes) munmap(base_ + capacity, kHugePageBytes - skipped);
  madvise(base_, capacity, MADV_HUGEPAGE);
  free_[0] = capacity_ = capacity;
}

Arena::~Arena() {
  if (base_ != nullptr) munmap(base_, capacity_);
}

void* Arena::allocate(int64_t bytes) {
  if (bytes < 0 || bytes > capacity_) return nullptr;
  const int64_t size = align_up(bytes, kAlignment) + kStaggerBytes;
  const std::lock_guard lock(mutex_);
  const auto hole =
      std::ranges::find_if(free_, [&](const auto& each) { return each.second >= size; });
  if (hole == free_.end()) return nullptr;
  const auto [offset, room] = *hole;
  if (const int64_t needed = align_up(offset + size, kHugePageBytes); needed > writable_) {
    if (mprotect(base_ + writable_, needed - writable_, PROT_READ | PROT_WRITE) != 0)
      return nullptr;
    if (size >= kLargeBlockBytes) {
      release_from(0);
      passing_.insert(offset);
    }
    writable_ = needed;
  }
  live_[offset] = size;
  if (room > size) free_[offset + size] = room - size;
  free_.erase(hole);
  live_bytes_ += size;
  recent_top_ = std::max(recent_top_, offset + size);
  return base_ + offset;
}

void Arena::free(void* block, Pages pages) {
  const int64_t offset = static_cast<std::byte*>(block) - base_;
  const std::lock_guard lock(mutex_);
  const int64_t size = live_.extract(offset).mapped();
  live_bytes_ -= size;
  auto hole = free_.emplace(offset, size).first;
  const auto joins_next = [this](auto first) {
    const auto second = std::next(first);
    if (second == free_.end() || first->first + first->second != second->first) return false;
    first->second += second->second;
    free_.erase(second);
    return true;
  };
  joins_next(hole);
  if (hole != free_.begin()) {
    if (const auto before = std::prev(hole); joins_next(before)) hole = before;
  }
  if (passing_.erase(offset) > 0) release_between(offset, offset + size);
  if (pages == Pages::release) release_between(hole->first, hole->first + hole->second);
}

bool Arena::contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_) <
         static_cast<uintptr_t>(capacity_);
}

void Arena::trim() {
  const std::lock_guard lock(mutex_);
  release_from(align_up(std::exchange(recent_top_, 0), kHugePageBytes));
}

void Arena::release() {
  const std::lock_guard lock(mutex_);
  release_from(0);
}

int64_t Arena::live_bytes() const {
  const std::lock_guard lock(mutex_);
  return live_bytes_;
}

void Arena::release_from(int64_t offset) {
  for (const auto& [start, size] : free_) release_between(std::max(start, offset), start + size);
}

void Arena::release_between(int64_t begin, int64_t end) {
  begin = align_up(begin, getpagesize());
  end = align_down(std::min(end, writable_), getpagesize());
  if (begin < end) madvise(base_ + begin, end - begin, MADV_DONTNEED);
}

}  // namespace tessera::offload
