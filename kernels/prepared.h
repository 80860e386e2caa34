#pragma once

#include <array>
#include <cstdint>
#include <variant>

#include "kernels/kernels.h"
#include "kernels/rules.h"

// A rule at one step, reduced to the fp32 scalars that its formula needs. As in LibTorch, they are
// worked out in double and rounded once: 1 - 0.999f is off by 1e-5 of its value.
namespace tessera::kernels {

/// Weight decay: the gradient gains `coupled` times the weight, which then shrinks to `keep`.
struct Decay {
  float coupled = 0;
  float keep = 1;
};

/// A running average: `keep` of the old value and `take` of the new.
struct Blend {
  float keep = 0;
  float take = 1;
};

struct AdamScalars {
  Decay decay;
  Blend mean;
  Blend square;
  float rate = 0;        ///< With the mean's bias correction.
  float root_scale = 1;  ///< The square's bias correction.
  float eps = 0;
  bool amsgrad = false;
};

struct SgdScalars {
  Decay decay;
  Blend buffer;
  float rate = 0;
  bool has_momentum = false;
  bool first_step = false;
  bool nesterov = false;
};

struct LionScalars {
  Decay decay;
  Blend direction;
  Blend mean;
  float rate = 0;
};

struct AdagradScalars {
  Decay decay;
  float initial_sum = 0;  ///< Zero after step 1.
  float rate = 0;
  float eps = 0;
};

struct RmsPropScalars {
  Decay decay;
  Blend average;
  float momentum = 0;
  float rate = 0;
  float eps = 0;
  bool has_momentum = false;
  bool centered = false;
};

using Scalars = std::variant<AdamScalars, SgdScalars, LionScalars, AdagradScalars, RmsPropScalars>;

Scalars prepare(const Rule& rule, int64_t step);

/// An UpdateJob as the loops take it.
struct PreparedUpdate {
  Scalars scalars;
  int64_t numel = 0;
  Input gradient;
  float* master = nullptr;
  std::array<float*, kStateSlots> state{};  ///< Null exactly where the rule keeps nothing.
  Output weights;
  float gradient_weight = 1;
  float gradient_scale = 1;
  bool adopt_edits = false;  ///< Never set without `weights`.
};

PreparedUpdate prepare(const UpdateJob& job);

}  // namespace tessera::kernels
