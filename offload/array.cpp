#include "offload/array.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <utility>

#include "offload/compute.h"

namespace tessera::offload {
namespace {

/// Finished transfers are looked for only once there are this many, since asking costs time.
constexpr size_t kTransfersKept = 64;

at::Tensor typed(const at::Tensor& buffer, at::ScalarType dtype, int64_t numel) {
  return buffer.view(dtype).narrow(0, 0, numel);
}

}  // namespace

at::Tensor Lease::operator[](Range part) {
  if (array_ == nullptr) return {};
  std::exchange(arrival_, {}).wait();
  return values_.narrow(0, part.begin - range_.begin, part.size());
}

void Lease::finish() {
  if (array_ == nullptr || array_->rests_on(values_.device())) return;
  Array& array = *array_;
  if (!values_.is_cpu()) {
    if (access_ != Access::read) {
      array.accumulate(range_, values_, 1, /*keep=*/false).join(values_.device());
    }
    return;
  }
  OffloadContext& context = *array.context_;
  Event done = arrival_;
  if (access_ != Access::read) {
    const std::vector<Event> after{arrival_, last_use_};
    const int64_t bytes = array.bytes(range_);
    if (array.file_) {
      const auto write = [&array, range = range_, from = values_] {
        array.write_file(range, from);
      };
      done = context.write(array.target_, "swap out", bytes, write, after);
    } else {
      const auto upload = [&] { array[range_].copy_(values_, /*non_blocking=*/true); };
      done = context.transfer(context.upload_, Lane::writes, "upload", bytes, upload, after);
    }
    array.note(range_, Access::modify, done);
  }
  array.pool().give_back(std::exchange(buffer_, {}), done);
}

Array::Array(OffloadContext& context, MemoryKind kind, const Placement& placement,
             at::ScalarType dtype, Range range, Pinning pinning)
    : context_(&context),
      kind_(kind),
      target_(std::make_shared<const Written>(kind == MemoryKind::gradients ? Written::gradients
                                                                            : Written::state)),
      pinning_(pinning),
      dtype_(dtype),
      range_(range),
      file_(placement.file) {
  if (file_) {
    file_offset_ = file_->reserve(bytes(range));
    context.tracker().count(kind, MemoryTier::nvme, bytes(range));
  } else if (placement.device.is_cpu() && pinning == Pinning::for_transfers) {
    values_ = context.allocate_for_transfer(kind, dtype, range.size());
  } else {
    values_ = context.tracker().allocate(kind, placement.device, dtype, range.size());
  }
}

at::Tensor Array::operator[](Range part) const {
  return values_.narrow(0, part.begin - range_.begin, part.size());
}

Lease Array::lease(Range part, Access access, at::Device device) {
  Lease lease;
  lease.array_ = this;
  lease.range_ = part;
  lease.access_ = access;
  if (rests_on(device)) {
    join(part, access, device);
    lease.values_ = (*this)[part];
    return lease;
  }
  if (!device.is_cpu()) {
    lease.values_ = at::empty({part.size()}, at::dtype(dtype_).device(device));
    if (access != Access::overwrite) read(part, lease.values_);
    return lease;
  }
  lease.buffer_ = pool().take();
  lease.values_ = typed(lease.buffer_, dtype_, part.size());
  if (access == Access::overwrite) {
    // Its write-back queues behind the earlier ones.
    if (!file_) lease.last_use_ = Event::now(values_.device());
    return lease;
  }
  std::vector<Event> after = pending(part, access);
  if (file_) {
    const auto fetch = [this, part, out = lease.values_] { read_file(part, out); };
    lease.arrival_ =
        context_->transfer(context_->reader_, Lane::reads, "swap in", bytes(part), fetch, after);
  } else {
    lease.arrival_ = context_->download(lease.values_, (*this)[part], std::move(after));
  }
  return lease;
}

void Array::read(Range part, const at::Tensor& out) {
  const bool uploads = !out.is_cpu() && !rests_on(out.device());
  if (!file_) {
    join(part, Access::read, values_.device());
    if (out.is_cpu() && values_.is_cpu() && out.scalar_type() == dtype_ && out.is_contiguous()) {
      // Three times as fast as ATen's loop on one thread.
      if (!part.empty()) std::memcpy(out.data_ptr(), (*this)[part].const_data_ptr(), bytes(part));
      return;
    }
    out.copy_((*this)[part], /*non_blocking=*/uploads);
    if (uploads) note(part, Access::read, Event::now(out.device()));
    return;
  }
  const std::vector<Range> chunks = part.chunks(context_->options().chunk_numel);
  Lease next;
  for (size_t i = 0; i < chunks.size(); ++i) {
    Lease current = i == 0 ? lease(chunks[0], Access::read, at::kCPU) : std::exchange(next, {});
    if (i + 1 < chunks.size()) next = lease(chunks[i + 1], Access::read, at::kCPU);
    out.narrow(0, chunks[i].begin - part.begin, chunks[i].size())
        .copy_(current[chunks[i]], /*non_blocking=*/uploads);
    pool().give_back(current.buffer_, Event::now(out.device()));
  }
}

void Array::write(Range part, const at::Tensor& values) {
  if (file_) return accumulate(part, values.to(dtype_), 1, /*keep=*/false).join(values.device());
  join(part, Access::modify, values_.device());
  (*this)[part].copy_(values);
}

Event Array::accumulate(Range part, const at::Tensor& values, double factor, bool keep,
                        const OnSum& on_sum) {
  Event arrival;
  for (const Range& chunk : part.chunks(context_->options().chunk_numel)) {
    const at::Tensor buffer = context_->transit_.take();
    const at::Tensor addend = typed(buffer, values.scalar_type(), chunk.size());
    arrival =
        context_->download(addend, values.narrow(0, chunk.begin - part.begin, chunk.size()), {});
    const auto add = [this, chunk, addend, factor, keep, on_sum] {
      const bool as_it_is = file_ && !keep && factor == 1 && addend.scalar_type() == dtype_;
      const at::Tensor scratch = file_ && !as_it_is ? context_->scratch_.take() : at::Tensor();
      TensorSum sum{.out = addend};
      if (!as_it_is) {
        sum.out = file_ ? typed(scratch, dtype_, chunk.size()) : (*this)[chunk];
        if (keep && file_) read_file(chunk, sum.out);
        if (keep) sum.terms.push_back({sum.out});
        sum.terms.push_back({addend, factor});
        weighted_sum({&sum, 1}, context_->options().threads);
      }
      if (on_sum) on_sum(chunk, sum.out);
      if (file_) write_file(chunk, sum.out);
      if (scratch.defined()) context_->scratch_.give_back(scratch, {});
    };
    std::vector<Event> after = pending(chunk, Access::modify);
    after.push_back(arrival);
    const Event done = context_->write(target_, "accumulate", bytes(chunk), add, after);
    note(chunk, Access::modify, done);
    context_->transit_.give_back(buffer, done);
  }
  return arrival;
}

Event Array::download(Range part, const at::Tensor& values) {
  Event done = context_->download((*this)[part], values, pending(part, Access::modify));
  note(part, Access::modify, done);
  return done;
}

void Array::move_to(const Placement& placement) {
  if (file_ ? file_ == placement.file : !placement.file && rests_on(placement.device)) return;
  Array next(*context_, kind_, placement, dtype_, range_, pinning_);
  // Transfers refer to both arrays.
  const auto settle = c10::make_scope_exit([context = context_] { context->drain(); });
  for (const Range& part : range_.chunks(context_->options().chunk_numel)) {
    Lease from = lease(part, Access::read, at::kCPU);
    Lease to = next.lease(part, Access::overwrite, at::kCPU);
    to[part].copy_(from[part]);
    from.finish();
    to.finish();
  }
  context_->finish();
  if (file_) context_->tracker().count(kind_, MemoryTier::nvme, -bytes(range_));
  next.target_ = target_;  // What the values lacked, they still lack.
  std::swap(*this, next);
}

std::vector<Event> Array::pending(Range part, Access access) const {
  std::vector<Event> events;
  for (const Transfer& transfer : transfers_) {
    const bool both_read = access == Access::read && transfer.access == Access::read;
    if (both_read || (transfer.range & part).empty() || is_written_off(transfer)) continue;
    events.push_back(transfer.done);
  }
  return events;
}

bool Array::is_written_off(const Transfer& transfer) const {
  return transfer.recoveries != context_->recoveries_ && transfer.done.has_failed();
}

void Array::join(Range part, Access access, at::Device device) const {
  for (const Event& event : pending(part, access)) event.join(device);
}

void Array::note(Range part, Access access, Event done) {
  const bool crowded = transfers_.size() >= kTransfersKept;
  std::erase_if(transfers_, [&](const Transfer& earlier) {
    const bool superseded = access == Access::modify && (earlier.range & part) == earlier.range;
    return superseded || is_written_off(earlier) || (crowded && earlier.done.passed());
  });
  transfers_.push_back({part, access, std::move(done), context_->recoveries_});
}

int64_t Array::bytes(Range part) const {
  return part.size() * static_cast<int64_t>(c10::elementSize(dtype_));
}

void Array::read_file(Range part, const at::Tensor& out) const {
  file_->read(file_offset_ + bytes({range_.begin, part.begin}),
              {static_cast<std::byte*>(out.data_ptr()), out.nbytes()});
}

void Array::write_file(Range part, const at::Tensor& values) const {
  file_->write(file_offset_ + bytes({range_.begin, part.begin}),
               {static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace tessera::offload
