#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/rules.h"

// Fused passes over host memory. Arrays need only their element's alignment. Each call shares its
// whole table of jobs among `threads` threads and blocks; no result depends on their number.
// Narrowing keeps infinities and NaN. Compact state is rounded stochastically, and all else to
// nearest even, as LibTorch's casts do.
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

/// Each element's random bits are `first` plus its index times `stride`. With those two drawn anew
/// for each update, any two elements' bits are as good as independent, for one addition each.
struct RandomBits {
  /// Of a parameter's elements in one update.
  static RandomBits of(uint64_t seed, std::string_view parameter, int64_t update);

  constexpr uint32_t at(int64_t index) const {
    return first + static_cast<uint32_t>(index) * stride;
  }
  constexpr RandomBits from(int64_t index) const { return {at(index), stride}; }

  uint32_t first = 0;
  uint32_t stride = 0;
};

struct UpdateJob {
  Rule rule;
  int64_t step = 1;  ///< Counts this update, from 1.
  int64_t numel = 0;
  Input gradient;
  /// Applied first, and rounded by itself: as if `weighted_sum` had stored the product in fp32.
  float gradient_weight = 1;
  float gradient_scale = 1;  ///< Unscales, averages and clips; negative to maximise.
  /// If null, `weights` have 16 bits and are the masters, together with any `corrections`.
  float* master = nullptr;
  std::array<void*, kStateSlots> state{};  ///< Of fp32, of bf16 or of codes, by `moment_bits`.
  Output weights;  ///< Receives the rounded master. Null where the masters are the weights.
  /// Reads `weights` first: one that differs from its rounded master replaces that master.
  bool adopt_edits = false;

  // Compact state. See kernels/formats.h.
  int8_t* corrections = nullptr;
  int moment_bits = 32;  ///< Fewer only where the rule's buffers `are_moments`.
  /// Of 8-bit moments, one for each block. The job starts at the start of a block.
  std::array<uint8_t*, 2> exponents{};
  RandomBits random = {};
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
