// Highway compiles this file once per instruction set.

#include "kernels/simd.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <variant>

#include "kernels/checksum.h"
#include "kernels/copy.h"

// Vectors of run-time length have no operators and fit in no array. NEON serves those CPUs.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Tails take the body's operations one lane at a time, and the build forbids fused multiply-adds.
// So an element's result depends neither on its position nor on the instruction set.
using Body = hn::ScalableTag<float>;
using Tail = hn::CappedTag<float, 1>;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Body()));

#undef TESSERA_FORMULA
#define TESSERA_FORMULA HWY_INLINE
// Each needs those before it.
// clang-format off
#include "kernels/simd_operators.h"
#include "kernels/simd_casts.h"
#include "kernels/formulas.h"
#include "kernels/formats.h"
#include "kernels/simd_update.h"
// clang-format on

void update_range(const PreparedUpdate& job, int64_t begin, int64_t end) {
  std::visit([&](const auto& scalars) { update_by(scalars, job, begin, end); }, job.scalars);
}

// In double no square of a float overflows, underflows or is rounded.
template <class D>
HWY_INLINE hn::Vec<D> add_squares(D d, hn::Vec<D> sum, Input values, int64_t at) {
  const auto value = hn::PromoteTo(d, load(hn::Rebind<float, D>(), values, at));
  return hn::MulAdd(value, value, sum);
}

double sum_squares_range(Input values, int64_t at, int64_t end) {
  const hn::ScalableTag<double> body;
  const hn::CappedTag<double, 1> tail;
  const auto lanes = static_cast<int64_t>(hn::Lanes(body));
  std::array sums{hn::Zero(body), hn::Zero(body), hn::Zero(body), hn::Zero(body)};
  for (; at + 4 * lanes <= end; at += 4 * lanes) {
    HWY_UNROLL(4)
    for (int i = 0; i < 4; ++i) sums[i] = add_squares(body, sums[i], values, at + i * lanes);
  }
  auto rest = hn::Zero(tail);
  for (; at < end; ++at) rest = add_squares(tail, rest, values, at);
  const auto total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return hn::GetLane(hn::SumOfLanes(body, total)) + hn::GetLane(rest);
}

template <class D>
HWY_INLINE void sum_at(D d, const SumJob& job, int64_t at) {
  // Only -0 adds nothing to both zeros.
  auto sum = hn::Set(d, job.terms.empty() ? 0.0F : -0.0F);
  for (const Term& term : job.terms) sum = sum + term.factor * load(d, term.values, at);
  store(d, sum, job.out, at);
}

constexpr int64_t kLineBytes = 64;
/// Less than this is likely to stay in the cache until it is read.
constexpr int64_t kLeastStreamedBytes = 32 << 10;
/// The CPU's own prefetcher starts anew on every page.
constexpr int64_t kPrefetchBytes = 1024;

int64_t bytes_to_next_line(const void* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kLineBytes);
}

/// The sum of several fp32 terms into other fp32 memory, as in a reduction, is not read again until
/// the update. So it goes past the cache, which saves fetching what it overwrites.
bool is_streamed(const SumJob& job, int64_t numel) {
  const auto suits = [&](const Term& term) {
    return term.values.dtype == Dtype::fp32 && term.values.data != job.out.data;
  };
  return job.out.dtype == Dtype::fp32 && job.terms.size() > 1 && 4 * numel >= kLeastStreamedBytes &&
         std::ranges::all_of(job.terms, suits);
}

/// Returns how far it got.
int64_t stream_sum(const SumJob& job, int64_t at, int64_t end) {
  auto* out = static_cast<float*>(job.out.data);
  for (; bytes_to_next_line(out + at) != 0; ++at) sum_at(Tail(), job, at);
  for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
    auto first = hn::Set(Body(), -0.0F);
    auto second = first;
    for (const Term& term : job.terms) {
      const float* values = static_cast<const float*>(term.values.data) + at;
      hwy::Prefetch(values + kPrefetchBytes / 4);
      first = first + term.factor * hn::LoadU(Body(), values);
      second = second + term.factor * hn::LoadU(Body(), values + kLanes);
    }
    hn::Stream(first, Body(), out + at);
    hn::Stream(second, Body(), out + at + kLanes);
  }
  hwy::FlushStream();
  return at;
}

void weighted_sum_range(const SumJob& shared, int64_t at, int64_t end) {
  const SumJob job = shared;
  if (is_streamed(job, end - at)) at = stream_sum(job, at, end);
  for (; at + kLanes <= end; at += kLanes) sum_at(Body(), job, at);
  for (; at < end; ++at) sum_at(Tail(), job, at);
}

/// `checksum_term` in every lane. It waits for memory, so it asks for that a page ahead.
template <class Bits>
uint32_t checksum_of(const Bits* values, int64_t at, int64_t end) {
  constexpr int64_t kAhead = 4096 / sizeof(Bits);
  const hn::ScalableTag<uint32_t> d;
  auto sums = hn::Zero(d);
  auto places = hn::Iota(d, static_cast<uint32_t>(at)) * hn::Set(d, kChecksumStride);
  for (; at + kLanes <= end; at += kLanes) {
    hwy::Prefetch(values + at + kAhead);
    const auto bits = hn::LoadU(hn::Rebind<Bits, decltype(d)>(), values + at);
    auto term = places;
    if constexpr (sizeof(Bits) == sizeof(uint32_t)) {
      term = term + bits;
    } else {
      term = term + hn::PromoteTo(d, bits);
    }
    term = (term ^ hn::ShiftRight<16>(term)) * hn::Set(d, kChecksumFactor);
    sums = sums + (term ^ hn::ShiftRight<15>(term));
    places = places + hn::Set(d, static_cast<uint32_t>(kLanes * kChecksumStride));
  }
  // For AVX-512, gcc's own sum of lanes adds signed integers, which must not overflow.
  std::array<uint32_t, kLanes> lanes;
  hn::StoreU(sums, d, lanes.data());
  uint32_t sum = std::reduce(lanes.begin(), lanes.end());
  for (; at < end; ++at) sum += checksum_term(values[at], static_cast<uint32_t>(at));
  return sum;
}

uint32_t checksum_range(Input values, int64_t at, int64_t end) {
  return values.dtype == Dtype::fp32
             ? checksum_of(static_cast<const uint32_t*>(values.data), at, end)
             : checksum_of(static_cast<const uint16_t*>(values.data), at, end);
}

void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t at = 0;
  if (bytes >= kLeastStreamedBytes) {
    const hn::ScalableTag<uint8_t> d;
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    at = bytes_to_next_line(to);
    std::memcpy(to, from, at);
    for (; at + lanes <= bytes; at += lanes) {
      const auto* source = reinterpret_cast<const uint8_t*>(from + at);
      hwy::Prefetch(source + kPrefetchBytes);
      hn::Stream(hn::LoadU(d, source), d, reinterpret_cast<uint8_t*>(to + at));
    }
    hwy::FlushStream();
  }
  std::memcpy(to + at, from + at, bytes - at);
}

}  // namespace tessera::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels::simd {

HWY_EXPORT(update_range);
HWY_EXPORT(sum_squares_range);
HWY_EXPORT(checksum_range);
HWY_EXPORT(weighted_sum_range);
HWY_EXPORT(stream_bytes);

void update(const PreparedUpdate& job, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(update_range)(job, begin, end);
}

double sum_squares(const NormJob& job, int64_t begin, int64_t end) {
  return HWY_DYNAMIC_DISPATCH(sum_squares_range)(job.values, begin, end);
}

uint32_t checksum(const NormJob& job, int64_t begin, int64_t end) {
  return HWY_DYNAMIC_DISPATCH(checksum_range)(job.values, begin, end);
}

void weighted_sum(const SumJob& job, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(weighted_sum_range)(job, begin, end);
}

}  // namespace tessera::kernels::simd

void tessera::kernels::copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  using namespace simd;
  HWY_DYNAMIC_DISPATCH(stream_bytes)(to, from, static_cast<int64_t>(bytes));
}
#endif
