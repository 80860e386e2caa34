#pragma once

#include "offload/array.h"

namespace tessera::zero {

using offload::Range;

/// One buffer of a fused optimizer's state, in full precision or compact. A part of it starts with
/// a block, and ends with one or with its parameter.
struct StateArray {
  /// The exponents that belong to `part`.
  static Range blocks_of(Range part);

  explicit operator bool() const { return static_cast<bool>(values); }
  int64_t bytes() const { return values.bytes() + exponents.bytes(); }

  /// As a new tensor in full precision.
  at::Tensor read(Range part, at::Device device);
  /// Rounds them to the nearest.
  void write(Range part, const at::Tensor& floats);

  int slot = 0;
  offload::Array values = {};
  offload::Array exponents = {};  ///< Only beside 8-bit values.
};

/// A part of `array` as a new tensor of its dtype.
at::Tensor read_copy(offload::Array& array, Range part, at::Device device);
/// The same in full precision.
at::Tensor read_floats(offload::Array& array, Range part, at::Device device);

}  // namespace tessera::zero
