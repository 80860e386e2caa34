#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstdint>
#include <mutex>

namespace tessera::testing {

/// Counts the bytes of the CPU tensors that are made while it lives.
class CountedMemory {
 public:
  CountedMemory() : outer_(c10::GetCPUAllocator()), before_(counter().live) {
    counter().peak = before_;
    c10::SetCPUAllocator(&counter());
  }
  CountedMemory(const CountedMemory&) = delete;
  CountedMemory& operator=(const CountedMemory&) = delete;
  ~CountedMemory() { c10::SetCPUAllocator(outer_); }

  int64_t live() const { return counter().live - before_; }
  int64_t peak() const { return counter().peak - before_; }

 private:
  // Each block starts with its size, since some kernels free by the data pointer alone.
  struct Counter : c10::Allocator {
    static constexpr size_t kHeader = 64;

    c10::DataPtr allocate(size_t nbytes) override {
      auto* block = static_cast<char*>(c10::alloc_cpu(nbytes + kHeader));
      add(*reinterpret_cast<int64_t*>(block) = static_cast<int64_t>(nbytes));
      return {block + kHeader, block + kHeader, &release, at::kCPU};
    }
    static void release(void* data) {
      if (data == nullptr) return;
      char* block = static_cast<char*>(data) - kHeader;
      counter().add(-*reinterpret_cast<int64_t*>(block));
      c10::free_cpu(block);
    }
    c10::DeleterFnPtr raw_deleter() const override { return &release; }
    void copy_data(void* to, const void* from, size_t nbytes) const override {
      default_copy_data(to, from, nbytes);
    }
    void add(int64_t nbytes) {
      const std::lock_guard lock(mutex);
      live += nbytes;
      peak = std::max(peak, live);
    }

    std::mutex mutex;
    int64_t live = 0;
    int64_t peak = 0;
  };

  static Counter& counter() {
    static auto* const instance = new Counter();  // Tensors may outlive statics.
    return *instance;
  }

  c10::Allocator* outer_;
  int64_t before_;
};

}  // namespace tessera::testing
