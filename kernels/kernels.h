#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/rules.h"

// Fused passes over host memory. Arrays need only their element's alignment. Each call shares its
// whole table of jobs among `threads` threads and blocks; no result depends on their number.
// Narrowing rounds to nearest even and keeps infinities and NaN, as LibTorch's casts do.
namespace tessera::kernels {

enum class Dtype : uint8_t { fp32, bf16, fp16 };

struct Input {
  const void* data = nullptr;
  Dtype dtype = Dtype::fp32;
};

struct Output {
  void* data = nullptr;
  Dtype dtype = Dtype::fp32;
};

struct UpdateJob {
  Rule rule;
  int64_t step = 1;  ///< Counts this update, from 1.
  int64_t numel = 0;
  Input gradient;
  /// Applied first, and rounded by itself: as if `weighted_sum` had stored the product in fp32.
  float gradient_weight = 1;
  float gradient_scale = 1;  ///< Unscales, averages and clips; negative to maximise.
  float* master = nullptr;
  std::array<float*, kStateSlots> state{};
  Output weights;  ///< Receives the rounded master. Null where the masters are the weights.
  /// Reads `weights` first: one that differs from its rounded master replaces that master.
  bool adopt_edits = false;
};

void update(std::span<const UpdateJob> jobs, int threads);

struct NormJob {
  Input values;
  int64_t numel = 0;
};

/// Writes each job's sum of squares. A sum is finite exactly if all its values are.
void sum_squares(std::span<const NormJob> jobs, std::span<double> sums, int threads);

/// Writes each job's sum of `checksum_term` over the bits of its elements, modulo 2^32.
void checksum(std::span<const NormJob> jobs, std::span<uint32_t> sums, int threads);

struct Term {
  Input values;
  float factor = 1;
};

/// out = the sum of factor * values over `terms`, added in fp32 in their order and rounded once.
/// One term with factor 1 is an exact cast, and none gives zeros. A term may be `out` itself.
struct SumJob {
  Output out;
  std::span<const Term> terms;
  int64_t numel = 0;
};

void weighted_sum(std::span<const SumJob> jobs, int threads);

}  // namespace tessera::kernels
