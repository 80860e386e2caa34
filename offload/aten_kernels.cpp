#include "offload/aten_kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <variant>

#include "kernels/checksum.h"
#include "offload/aten_formulas.h"
#include "offload/compact.h"
#include "offload/range.h"

namespace tessera::offload::aten {
namespace {

// Like the kernels, these passes stay out of autograd's graph and version counters.
using Unrecorded = at::AutoDispatchBelowADInplaceOrView;

at::Tensor flat(const at::Tensor& tensor) { return tensor.view(-1); }
at::Tensor widened(const at::Tensor& tensor, at::ScalarType dtype = at::kFloat) {
  return flat(tensor).to(dtype);
}

at::Tensor edited(const at::Tensor& master, const at::Tensor& weights) {
  const at::Tensor stored = widened(weights);
  const at::Tensor rounded = widened(master.to(weights.scalar_type()));
  return at::where(stored.view(at::kInt) == rounded.view(at::kInt), master, stored);
}

/// `RandomBits::at` of each element, in int32, which wraps as uint32 does.
at::Tensor random_bits(const TensorUpdate& job) {
  return at::arange(job.gradient.numel(), job.gradient.options().dtype(at::kInt))
      .mul_(static_cast<int32_t>(job.random.stride))
      .add_(static_cast<int32_t>(job.random.first));
}

at::Tensor read_master(const TensorUpdate& job) {
  if (!job.master.defined()) return CompactMasters{flat(job.weights), job.corrections}.floats();
  const at::Tensor master = flat(job.master);
  return job.adopt_edits && job.weights.defined() ? edited(master, job.weights) : master;
}

void write_master(const TensorUpdate& job, const at::Tensor& master) {
  if (job.master.defined()) {
    flat(job.master).copy_(master);
    if (job.weights.defined()) flat(job.weights).copy_(master);
    return;
  }
  const auto compact = CompactMasters::of(master, job.weights.scalar_type(),
                                          job.corrections.defined() ? 24 : 16, random_bits(job));
  flat(job.weights).copy_(compact.weights);
  if (job.corrections.defined()) job.corrections.copy_(compact.corrections);
}

at::Tensor read_slot(const TensorUpdate& job, int slot) {
  const at::Tensor values = flat(job.state[slot]);
  return job.moment_bits == 32 ? values : CompactMoments{values, job.exponents[slot]}.floats(slot);
}

void write_slot(const TensorUpdate& job, int slot, const at::Tensor& values) {
  const CompactMoments stored =
      job.moment_bits == 32 ? CompactMoments{values}
                            : CompactMoments::of(values, slot, job.moment_bits, random_bits(job));
  flat(job.state[slot]).copy_(stored.values);
  if (stored.exponents.defined()) job.exponents[slot].copy_(stored.exponents);
}

template <class Real>
void update_one(const TensorUpdate& job) {
  State<at::Tensor> state;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (kernels::state_spec(job.rule).uses(slot)) state[slot] = read_slot(job, slot);
  }
  at::Tensor master = read_master(job);
  at::Tensor gradient = widened(job.gradient, master.scalar_type());
  if (job.gradient_weight != 1) gradient = job.gradient_weight * gradient;
  master = std::visit(
      [&](const auto& scalars) {
        return next_weight(scalars, master, job.gradient_scale * gradient, state);
      },
      kernels::prepare<Real>(job.rule, job.step));

  write_master(job, master);
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (state[slot].defined()) write_slot(job, slot, state[slot]);
  }
}

void sum_one(const TensorSum& job) {
  at::Tensor sum;
  for (const TensorTerm& term : job.terms) {
    const at::Tensor product =
        term.factor * widened(term.values, full_precision(job.out.scalar_type()));
    sum = sum.defined() ? sum + product : product;
  }
  if (sum.defined()) {
    flat(job.out).copy_(sum);
  } else {
    job.out.zero_();
  }
}

/// `kernels::checksum_term` of each of `values`, in int32, which wraps as uint32 does.
at::Tensor checksum_terms(const at::Tensor& values, int64_t first_index) {
  const at::Tensor bits = values.scalar_type() == at::kFloat
                              ? values.view(at::kInt)
                              : values.view(at::kShort).to(at::kInt).bitwise_and_(0xffff);
  const at::Tensor places = at::arange(values.numel(), bits.options())
                                .add_(static_cast<int32_t>(first_index))
                                .mul_(static_cast<int32_t>(kernels::kChecksumStride));
  at::Tensor terms = places.add_(bits);
  terms = (terms ^ right<16>(terms)).mul_(static_cast<int32_t>(kernels::kChecksumFactor));
  return terms ^ right<15>(terms);
}

}  // namespace

void update(std::span<const TensorUpdate> jobs) {
  const Unrecorded unrecorded;
  for (const TensorUpdate& job : jobs) {
    if (job.gradient.numel() == 0) continue;
    const bool is_fp64 = job.master.defined() && job.master.scalar_type() == at::kDouble;
    is_fp64 ? update_one<double>(job) : update_one<float>(job);
  }
}

void weighted_sum(std::span<const TensorSum> jobs) {
  const Unrecorded unrecorded;
  for (const TensorSum& job : jobs) {
    if (job.out.numel() > 0) sum_one(job);
  }
}

at::Tensor sum_squares(std::span<const at::Tensor> values) {
  const Unrecorded unrecorded;
  const auto count = static_cast<int64_t>(values.size());
  at::Tensor sums = at::empty({count}, values.front().options().dtype(at::kDouble));
  for (int64_t i = 0; i < count; ++i) {
    const at::Tensor wide = values[i].to(at::kDouble);
    sums[i].copy_((wide * wide).sum());
  }
  return sums;
}

at::Tensor checksum(std::span<const at::Tensor> values) {
  constexpr int64_t kChunkNumel = 1 << 22;  // A job may be the largest tensor of the model.
  const Unrecorded unrecorded;
  const auto count = static_cast<int64_t>(values.size());
  at::Tensor sums = at::zeros({count}, values.front().options().dtype(at::kInt));
  for (int64_t i = 0; i < count; ++i) {
    const at::Tensor flat = values[i].view(-1);
    for (const Range& part : Range{0, flat.numel()}.chunks(kChunkNumel)) {
      sums[i].add_(checksum_terms(flat.slice(0, part.begin, part.end), part.begin).sum(at::kInt));
    }
  }
  return sums;
}

}  // namespace tessera::offload::aten
