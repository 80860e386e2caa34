#include "offload/aten_kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <variant>

#include "kernels/checksum.h"
#include "kernels/prepared.h"
#include "offload/range.h"

namespace tessera::offload::aten {
namespace {

// Like the kernels, these passes stay out of autograd's graph and version counters.
using Unrecorded = at::AutoDispatchBelowADInplaceOrView;

at::Tensor root(const at::Tensor& value) { return value.sqrt(); }
at::Tensor larger(const at::Tensor& a, const at::Tensor& b) { return at::maximum(a, b); }
at::Tensor sign_of(const at::Tensor& value) { return value.sign(); }

#define TESSERA_FORMULA
#include "kernels/formulas.h"
#undef TESSERA_FORMULA

at::Tensor flat(const at::Tensor& tensor) { return tensor.view(-1); }
at::Tensor widened(const at::Tensor& tensor, at::ScalarType dtype = at::kFloat) {
  return flat(tensor).to(dtype);
}

at::Tensor edited(const at::Tensor& master, const at::Tensor& weights) {
  const at::Tensor stored = widened(weights);
  const at::Tensor rounded = widened(master.to(weights.scalar_type()));
  return at::where(stored.view(at::kInt) == rounded.view(at::kInt), master, stored);
}

template <class Real>
void update_one(const TensorUpdate& job) {
  State<at::Tensor> state;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (kernels::state_spec(job.rule).uses(slot)) state[slot] = flat(job.state[slot]);
  }
  at::Tensor master = flat(job.master);
  if (job.adopt_edits && job.weights.defined()) master = edited(master, job.weights);
  at::Tensor gradient = widened(job.gradient, master.scalar_type());
  if (job.gradient_weight != 1) gradient = job.gradient_weight * gradient;
  master = std::visit(
      [&](const auto& scalars) {
        return next_weight(scalars, master, job.gradient_scale * gradient, state);
      },
      kernels::prepare<Real>(job.rule, job.step));

  flat(job.master).copy_(master);
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (state[slot].defined()) flat(job.state[slot]).copy_(state[slot]);
  }
  if (job.weights.defined()) flat(job.weights).copy_(master);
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
  const auto fold = [](const at::Tensor& bits, int by) {
    return bits ^ bits.bitwise_right_shift(by).bitwise_and_((1 << (32 - by)) - 1);
  };
  const at::Tensor bits = values.scalar_type() == at::kFloat
                              ? values.view(at::kInt)
                              : values.view(at::kShort).to(at::kInt).bitwise_and_(0xffff);
  const at::Tensor places = at::arange(values.numel(), bits.options())
                                .add_(static_cast<int32_t>(first_index))
                                .mul_(static_cast<int32_t>(kernels::kChecksumStride));
  return fold(fold(places.add_(bits), 16).mul_(static_cast<int32_t>(kernels::kChecksumFactor)), 15);
}

}  // namespace

void update(std::span<const TensorUpdate> jobs) {
  const Unrecorded unrecorded;
  for (const TensorUpdate& job : jobs) {
    if (job.master.numel() == 0) continue;
    job.master.scalar_type() == at::kDouble ? update_one<double>(job) : update_one<float>(job);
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
