#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>

#include "tessera/log.h"
#include "tessera/memory.h"

namespace tessera::offload {

inline MemoryTier tier_of(at::Device device) {
  return device.is_cpu() ? MemoryTier::host : MemoryTier::device;
}

/// Allocates an engine's memory and accounts for it. Thread-safe. What it allocates may outlive it.
class MemoryTracker : public std::enable_shared_from_this<MemoryTracker> {
 public:
  explicit MemoryTracker(LogSink log) : log_(std::move(log)) {}

  /// Zeros, of exactly this size. See Note [Order on a device].
  at::Tensor allocate(MemoryKind kind, at::Device device, at::ScalarType dtype, int64_t numel);

  /// Zeros on the host, locked in memory for copies to and from `accelerator`. If the system
  /// refuses to lock them, there is one notice, and they stay pageable.
  at::Tensor allocate_pinned(MemoryKind kind, at::Device accelerator, at::ScalarType dtype,
                             int64_t numel);

  /// Accounts for bytes that came from elsewhere or, if negative, went.
  void count(MemoryKind kind, MemoryTier tier, int64_t bytes);

  MemoryReport report() const;

 private:
  at::Tensor adopt(MemoryKind kind, void* data, const at::TensorOptions& options, int64_t numel,
                   std::shared_ptr<void> owner, int64_t pinned_bytes);

  LogSink log_;
  mutable std::mutex mutex_;
  MemoryReport report_;
  std::once_flag lock_refused_;
};

}  // namespace tessera::offload
