#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/where.h>

#include <array>

#include "kernels/kernels.h"
#include "kernels/prepared.h"

// The kernels' formulas and formats, on tensors of floats and of int32.
namespace tessera::offload::aten {

inline at::Tensor root(const at::Tensor& value) { return value.sqrt(); }
inline at::Tensor larger(const at::Tensor& a, const at::Tensor& b) { return at::maximum(a, b); }
inline at::Tensor sign_of(const at::Tensor& value) { return value.sign(); }

template <int Bits>
at::Tensor left(const at::Tensor& value) {
  return value * (1 << Bits);
}
template <int Bits>
at::Tensor right(const at::Tensor& value) {
  return value.bitwise_right_shift(Bits).bitwise_and_(static_cast<int32_t>(UINT32_MAX >> Bits));
}

inline at::Tensor at_least(const at::Tensor& value, int least) { return value.clamp_min(least); }
inline at::Tensor at_most(const at::Tensor& value, int most) { return value.clamp_max(most); }
inline at::Tensor below(const at::Tensor& value, int limit) { return value.lt(limit); }
inline at::Tensor has_any(const at::Tensor& value, int bits) { return (value & bits).ne(0); }
inline at::Tensor share_of(int whole, const at::Tensor& fraction) {
  return right<16>((fraction & 0xffff) * whole);
}
inline at::Tensor choose(const at::Tensor& condition, const at::Tensor& a, const at::Tensor& b) {
  return at::where(condition, a, b);
}
inline at::Tensor filled(const at::Tensor& like, int value) {
  return at::full({}, value, like.options());
}
inline at::Tensor bits_of(const at::Tensor& value) { return value.view(at::kInt); }
inline at::Tensor float_of(const at::Tensor& bits) { return bits.view(at::kFloat); }
inline at::Tensor truncated(const at::Tensor& value) { return value.to(at::kInt); }
inline at::Tensor converted(const at::Tensor& value) { return value.to(at::kFloat); }

#define TESSERA_FORMULA
#include "kernels/formats.h"
#include "kernels/formulas.h"
#undef TESSERA_FORMULA

}  // namespace tessera::offload::aten
