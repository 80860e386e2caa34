#pragma once

#include <array>
#include <cstdint>
#include <variant>

#include "kernels/kernels.h"
#include "kernels/rules.h"

// A rule at one step, reduced to the scalars that its formula needs. As in LibTorch, they are
// worked out in double and rounded once: 1 - 0.999f is off by 1e-5 of its value.
namespace tessera::kernels {

/// Weight decay: the gradient gains `coupled` times the weight, which then shrinks to `keep`.
template <class Real>
struct Decay {
  Real coupled = 0;
  Real keep = 1;
};

/// A running average: `keep` of the old value and `take` of the new.
template <class Real>
struct Blend {
  Real keep = 0;
  Real take = 1;
};

template <class Real>
struct AdamScalars {
  Decay<Real> decay;
  Blend<Real> mean;
  Blend<Real> square;
  Real rate = 0;        ///< With the mean's bias correction.
  Real root_scale = 1;  ///< The square's bias correction.
  Real eps = 0;
  bool amsgrad = false;
};

template <class Real>
struct SgdScalars {
  Decay<Real> decay;
  Blend<Real> buffer;
  Real rate = 0;
  bool has_momentum = false;
  bool first_step = false;
  bool nesterov = false;
};

template <class Real>
struct LionScalars {
  Decay<Real> decay;
  Blend<Real> direction;
  Blend<Real> mean;
  Real rate = 0;
};

template <class Real>
struct AdagradScalars {
  Decay<Real> decay;
  Real initial_sum = 0;  ///< Zero after step 1.
  Real rate = 0;
  Real eps = 0;
};

template <class Real>
struct RmsPropScalars {
  Decay<Real> decay;
  Blend<Real> average;
  Real momentum = 0;
  Real rate = 0;
  Real eps = 0;
  bool has_momentum = false;
  bool centered = false;
};

template <class Real>
using ScalarsOf = std::variant<AdamScalars<Real>, SgdScalars<Real>, LionScalars<Real>,
                               AdagradScalars<Real>, RmsPropScalars<Real>>;
using Scalars = ScalarsOf<float>;

/// How many buffers a rule has where they are compact.
template <class RuleScalars>
inline constexpr int kMomentsOf = 0;
template <>
inline constexpr int kMomentsOf<AdamScalars<float>> = 2;
template <>
inline constexpr int kMomentsOf<SgdScalars<float>> = 1;
template <>
inline constexpr int kMomentsOf<LionScalars<float>> = 1;

/// `Real` is float or double.
template <class Real>
ScalarsOf<Real> prepare(const Rule& rule, int64_t step);

/// An UpdateJob as the loops take it.
struct PreparedUpdate {
  constexpr bool is_compact() const { return master_bits != 32 || moment_bits != 32; }

  Scalars scalars;
  int64_t numel = 0;
  Input gradient;
  float* master = nullptr;
  std::array<void*, kStateSlots> state{};  ///< Null exactly where the rule keeps nothing.
  Output weights;
  int8_t* corrections = nullptr;
  std::array<uint8_t*, 2> exponents{};
  float gradient_weight = 1;
  float gradient_scale = 1;
  RandomBits random;
  uint8_t master_bits = 32;
  uint8_t moment_bits = 32;  ///< 32 where the rule keeps nothing.
  bool adopt_edits = false;  ///< Never set without `weights`.
};

PreparedUpdate prepare(const UpdateJob& job);

}  // namespace tessera::kernels
