#pragma once

#include <cstdint>

// Note [Recycling]
// LibTorch keeps a GPU's freed memory for the next tensor, but takes the CPU's from malloc. That
// gives large blocks back to the system, and often cannot fit an aligned block into the hole that
// an equal one has left. So each step would either fault its activations and gradients in anew, a
// quarter of its time, or keep every gradient resident. Instead, the large tensors of a pass come
// from an arena.
//
// LibTorch has one CPU allocator per process, so ours stands in front of the default one, and
// passes on whatever is not asked for inside a pass. It stays once it is there, since some kernels
// free a bare pointer through the allocator of the moment. It never displaces a user's own.
namespace tessera::offload {

/// Keeps the arena's memory resident while it lives. See Note [Recycling].
class CpuCachingAllocator {
 public:
  /// While it lives, this thread's large CPU tensors come from the arena. They may outlive both.
  class Pass {
   public:
    /// Does nothing without an allocator.
    explicit Pass(const CpuCachingAllocator* allocator);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

   private:
    bool outer_;
  };

  CpuCachingAllocator();
  CpuCachingAllocator(const CpuCachingAllocator&) = delete;
  CpuCachingAllocator& operator=(const CpuCachingAllocator&) = delete;
  ~CpuCachingAllocator();

  /// Of the tensors that are in the arena now.
  static int64_t live_bytes();
};

}  // namespace tessera::offload
