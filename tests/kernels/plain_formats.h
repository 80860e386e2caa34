#pragma once

#include <torch/torch.h>

#include "kernels/kernels.h"

// The compact formats as docs/checkpoint-format.md has them: in numbers, and without tricks on
// bits. Values are fp64, and `random` holds each element's 32 random bits as an int64.
namespace tessera::kernels::plain {

/// So many of them, from that bit up, as a fraction of 1.
inline at::Tensor fraction(const at::Tensor& random, int from, int count) {
  return at::floor_divide(random, 1 << from).remainder(1 << count).to(at::kDouble) / (1 << count);
}

/// The finite values of a 16-bit dtype from 0 up.
inline at::Tensor grid_of(at::ScalarType dtype) {
  return at::arange(dtype == at::kHalf ? 0x7c00 : 0x7f80, at::kShort).view(dtype).to(at::kDouble);
}

/// Where each magnitude lies on `grid`: at an index, and some 65,536ths of the way to the next.
inline at::Tensor places_on(const at::Tensor& grid, const at::Tensor& values) {
  const at::Tensor below = at::searchsorted(grid, values.abs(), false, /*right=*/true) - 1;
  const at::Tensor low = grid.take(below);
  return below + ((values.abs() - low) / (grid.take(below + 1) - low) * 65536).floor() / 65536;
}

inline at::Tensor values_at(const at::Tensor& grid, const at::Tensor& places) {
  const at::Tensor below = places.to(at::kLong);
  return at::lerp(grid.take(below), grid.take(below + 1), places - below);
}

inline at::Tensor in_16_bits(const at::Tensor& values, at::ScalarType dtype,
                             const at::Tensor& chance) {
  const at::Tensor grid = grid_of(dtype);
  return values_at(grid, (places_on(grid, values) + chance).floor()).copysign(values);
}

struct Master {
  at::Tensor value() const {
    const at::Tensor grid = grid_of(dtype);
    const at::Tensor places = places_on(grid, weight) + correction * weight.ne(0) * 257 / 65536;
    return values_at(grid, places).copysign(weight);
  }

  at::ScalarType dtype;
  at::Tensor weight;
  at::Tensor correction;
};

inline Master master(const at::Tensor& values, at::ScalarType dtype, int bits,
                     const at::Tensor& random) {
  const at::Tensor chance = fraction(random, 16, 16);
  if (bits == 16) return {dtype, in_16_bits(values, dtype, chance), at::zeros_like(values)};
  const at::Tensor grid = grid_of(dtype);
  at::Tensor places = places_on(grid, values);
  if (dtype == at::kHalf) places = at::where(places < 1, (places + chance).floor(), places);
  places += ((chance * 257).floor() - 128) / 65536;
  const at::Tensor nearest = (places + 0.5).floor();
  return {dtype, values_at(grid, nearest).copysign(values),
          ((places - nearest) * 65536 / 257).round().clamp(-127, 127)};
}

/// For magnitudes that are 0 or far above fp32's least.
inline at::Tensor moment(const at::Tensor& values, int slot, int bits, const at::Tensor& random) {
  const int from = slot == 0 ? 8 : 0;
  if (bits == 16) return in_16_bits(values, at::kBFloat16, fraction(random, from, 16));
  const auto power_below = [](const at::Tensor& size) { return size.log2().floor().exp2(); };
  const at::Tensor step = power_below(values.abs()) / 8;
  at::Tensor sizes =
      ((values.abs() / step + fraction(random, from, 20)).floor() * step).nan_to_num(0);
  for (const at::Tensor& block : sizes.split(kBlockNumel)) {
    if (block.numel() == 0) continue;
    const at::Tensor least = power_below(block.max()) * (slot == 0 ? 0x1p-15 : 0x1p-31);
    block.copy_(slot == 0 ? block * (block > least) : block.clamp_min(least));
  }
  return sizes.copysign(values);
}

inline at::Tensor moment_of(const at::Tensor& codes, const at::Tensor& exponents, int slot) {
  const at::Tensor size = codes.to(at::kDouble).remainder(slot == 0 ? 128 : 256);
  const at::Tensor exponent =
      (size / 8).floor() + exponents.repeat_interleave(kBlockNumel).narrow(0, 0, codes.numel());
  const at::Tensor value =
      (exponent.clamp_max(1) + size.remainder(8) / 8) * (exponent.clamp_min(1) - 127).exp2();
  return slot == 0 ? value * (size > 0) * at::where(codes >= 128, -1, 1) : value;
}

}  // namespace tessera::kernels::plain
