#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "offload/context.h"
#include "offload/host/swap_file.h"
#include "offload/range.h"

namespace tessera::offload {

/// Where an array rests: in `file` if there is one, and otherwise on `device`.
struct Placement {
  bool operator==(const Placement&) const = default;
  MemoryTier tier() const { return file ? MemoryTier::nvme : tier_of(device); }

  at::Device device = at::kCPU;
  std::shared_ptr<SwapFile> file = {};
};

/// `overwrite` gives undefined values, all of which the caller replaces.
enum class Access { read, modify, overwrite };

/// Whether the compute device copies from or to an array in host memory where it lies.
enum class Pinning { none, for_transfers };

class Array;

/// A part of an array, within reach of one device: the array itself, or a copy that is on its way.
class Lease {
 public:
  Lease() = default;
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&&) noexcept = default;

  /// `part` of the leased range; the first call waits for it. Undefined for an empty lease.
  at::Tensor operator[](Range part);

  /// Ends the lease, and starts to write a modified copy back.
  void finish();

 private:
  friend class Array;

  Array* array_ = nullptr;
  Range range_;
  Access access_ = Access::read;
  at::Tensor values_;
  at::Tensor buffer_;  ///< Behind `values_`, if they are a copy on the host.
  Event arrival_;
  Event last_use_;  ///< By the device, of the values that it overwrites.
};

/// A flat array on any tier, indexed from `range.begin`. It orders its own transfers among
/// themselves and with its methods; use it from one thread at a time.
class Array {
 public:
  /// No array: see `operator bool`.
  Array() = default;
  /// Zeros.
  Array(OffloadContext& context, MemoryKind kind, const Placement& placement, at::ScalarType dtype,
        Range range, Pinning pinning = Pinning::none);

  explicit operator bool() const { return context_ != nullptr; }
  at::ScalarType dtype() const { return dtype_; }
  int64_t bytes() const { return bytes(range_); }
  bool rests_on(at::Device device) const { return values_.defined() && values_.device() == device; }
  /// The values themselves, where they rest in memory, with no regard for transfers.
  at::Tensor operator[](Range part) const;

  /// Unless the array rests on `device`, `part` is at most one chunk.
  Lease lease(Range part, Access access, at::Device device);

  /// Copy between `part` and a tensor on any device. See Note [Order on a device].
  void read(Range part, const at::Tensor& out);
  void write(Range part, const at::Tensor& values);

  /// Called on another thread with each chunk's new values, while they are in the cache.
  using OnSum = std::function<void(Range, const at::Tensor&)>;
  /// Starts to add `factor` times `values`, from the compute device, to an array that rests
  /// elsewhere, or to overwrite it. They may be reused after the event.
  Event accumulate(Range part, const at::Tensor& values, double factor, bool keep,
                   const OnSum& on_sum = {});
  /// The same for overwriting an array in host memory that has their dtype. The host does nothing.
  Event download(Range part, const at::Tensor& values);

  /// Takes its values to another place, and waits for that. No array gives back space in a file.
  void move_to(const Placement& placement);

  /// The transfers that an access to `part` must follow.
  std::vector<Event> pending(Range part, Access access) const;

 private:
  friend class Lease;
  struct Transfer {
    Range range;
    Access access;
    Event done;
    int64_t recoveries;  ///< Of the context, until then.
  };

  bool is_written_off(const Transfer& transfer) const;
  void join(Range part, Access access, at::Device device) const;
  void note(Range part, Access access, Event done);
  int64_t bytes(Range part) const;
  void read_file(Range part, const at::Tensor& out) const;
  void write_file(Range part, const at::Tensor& values) const;
  BufferPool& pool() const { return file_ ? context_->swap_ : context_->transit_; }

  OffloadContext* context_ = nullptr;
  MemoryKind kind_ = MemoryKind::buffers;
  LostWrites::Target target_;
  Pinning pinning_ = Pinning::none;
  at::ScalarType dtype_ = at::kFloat;
  Range range_;
  at::Tensor values_;
  std::shared_ptr<SwapFile> file_;
  int64_t file_offset_ = 0;
  std::vector<Transfer> transfers_;
};

}  // namespace tessera::offload
