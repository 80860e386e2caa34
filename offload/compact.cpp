#include "offload/compact.h"

#include <ATen/ops/constant_pad_nd.h>

#include "offload/aten_formulas.h"

namespace tessera::offload {
namespace {

using namespace aten;

kernels::Dtype dtype_of(at::ScalarType dtype) {
  return dtype == at::kHalf ? kernels::Dtype::fp16 : kernels::Dtype::bf16;
}

at::Tensor from_short_bits(const at::Tensor& bits, at::ScalarType dtype) {
  return bits.to(at::kShort).view(dtype);
}

/// One row for each block, the last filled with zeros.
at::Tensor in_blocks(const at::Tensor& flat) {
  const int64_t blocks = kernels::blocks_of(flat.numel());
  const int64_t missing = blocks * kernels::kBlockNumel - flat.numel();
  return (missing == 0 ? flat : at::constant_pad_nd(flat, {0, missing}))
      .view({blocks, kernels::kBlockNumel});
}

}  // namespace

CompactMasters CompactMasters::of(const at::Tensor& values, at::ScalarType dtype, int bits,
                                  const at::Tensor& random) {
  const at::Tensor wide = values.to(at::kFloat);
  if (random.defined() && bits == 16) {
    return {from_short_bits(master_in_16_bits(wide, dtype_of(dtype), random), dtype)};
  }
  if (random.defined()) {
    const auto [weights, corrections] = master_in_24_bits(wide, dtype_of(dtype), random);
    return {from_short_bits(weights, dtype), corrections.to(at::kChar)};
  }
  // Other ranks get the weights of LibTorch's own cast, which breaks a tie its own way.
  const at::Tensor weights = values.to(dtype);
  if (bits == 16) return {weights};
  const at::Tensor error =
      position_of(wide, dtype_of(dtype)) - position_of(weights.to(at::kFloat), dtype_of(dtype));
  return {weights, correction_at((error + 0x8000).clamp_(0, 0xffff)).to(at::kChar)};
}

at::Tensor CompactMasters::floats() const {
  if (!corrections.defined()) return weights.to(at::kFloat);
  return master_of(weights.view(at::kShort).to(at::kInt), corrections.to(at::kInt),
                   dtype_of(weights.scalar_type()));
}

CompactMoments CompactMoments::of(const at::Tensor& values, int slot, int bits,
                                  const at::Tensor& random) {
  const at::Tensor wide = values.to(at::kFloat);
  if (bits == 16) {
    return {random.defined() ? from_short_bits(moment_in_16_bits(wide, slot, random), at::kBFloat16)
                             : wide.to(at::kBFloat16)};
  }
  constexpr int kHalfway = 1 << 19;
  const at::Tensor rounded =
      in_blocks(random.defined() ? moment_in_12_bits(wide, slot, random)
                                 : bits_of(slot == 0 ? wide : wide.abs()) + kHalfway);
  const at::Tensor exponents =
      exponent_for(size_of_moment(rounded, slot).amax(1, /*keepdim=*/true), slot);
  const at::Tensor codes = moment_in_8_bits(rounded, slot, left<23>(exponents));
  return {codes.view(-1).narrow(0, 0, wide.numel()).to(at::kByte),
          exponents.view(-1).to(at::kByte)};
}

at::Tensor CompactMoments::floats(int slot) const {
  if (!exponents.defined()) return values.to(at::kFloat);
  const at::Tensor codes = in_blocks((slot == 0 ? values.view(at::kChar) : values).to(at::kInt));
  const at::Tensor floors = left<23>(exponents.to(at::kInt)).unsqueeze(1);
  return moment_of(codes, slot, floors).view(-1).narrow(0, 0, values.numel());
}

}  // namespace tessera::offload
