#pragma once

#include <ATen/core/Tensor.h>

// Compact masters and moments to fp32 and back, as ATen operators on flat tensors of any device.
// kernels/formats.h has the formats. `random` is an int32 for each element; without it, values are
// rounded to the nearest.
namespace tessera::offload {

/// 16-bit weights and, for 24 bits, their int8 corrections.
struct CompactMasters {
  /// `dtype` is that of the weights.
  static CompactMasters of(const at::Tensor& values, at::ScalarType dtype, int bits,
                           const at::Tensor& random = {});
  at::Tensor floats() const;

  at::Tensor weights;
  at::Tensor corrections = {};
};

/// In bf16, or as uint8 codes with a uint8 exponent for each block. They start with a block.
struct CompactMoments {
  static CompactMoments of(const at::Tensor& values, int slot, int bits,
                           const at::Tensor& random = {});
  at::Tensor floats(int slot) const;

  at::Tensor values;
  at::Tensor exponents = {};
};

}  // namespace tessera::offload
