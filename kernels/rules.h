#pragma once

#include <array>
#include <cstdint>
#include <variant>

// The hyperparameters of every element-wise optimizer. Each follows LibTorch's class of the same
// name; Lion follows Chen et al. (2023), with sign(0) = 0.
namespace tessera::kernels {

/// State: exp_avg, exp_avg_sq and, with `amsgrad`, max_exp_avg_sq.
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_decay = true;  ///< AdamW. Otherwise the decay is added to the gradient.
  bool bias_correction = true;
  bool amsgrad = false;
};

/// State: with momentum, momentum_buffer, which step 1 sets to the gradient without dampening.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// State: exp_avg.
struct Lion {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double weight_decay = 0;
};

/// State: sum, to which step 1 adds `initial_accumulator_value`.
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
};

/// State: square_avg; with momentum, momentum_buffer; if `centered`, grad_avg.
struct RmsProp {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
};

using Rule = std::variant<Adam, Sgd, Lion, Adagrad, RmsProp>;

inline constexpr int kStateSlots = 3;

/// The buffers that a rule keeps for each parameter. Allocation, checkpoints and the memory
/// estimate all read this. Each buffer has the parameter's size, and is zero before step 1.
struct StateSpec {
  bool uses(int slot) const { return names.at(slot) != nullptr; }
  int buffers() const;

  /// LibTorch's names, or null. A buffer keeps its slot whether or not the earlier ones are in use.
  std::array<const char*, kStateSlots> names = {};
  /// Whether they are a mean and, maybe, a mean square. Only those can have fewer than 32 bits:
  /// a running sum or maximum would keep every rounding error.
  bool are_moments = false;
};

StateSpec state_spec(const Rule& rule);

/// 8-bit moments share an exponent with the others of their block, which has this many.
inline constexpr int64_t kBlockNumel = 16;

constexpr int64_t blocks_of(int64_t numel) { return (numel + kBlockNumel - 1) / kBlockNumel; }

/// How masters and state are stored, where 32 bits stand for full precision. See kernels/formats.h.
struct StateFormat {
  bool operator==(const StateFormat&) const = default;

  // For each parameter, beside a 16-bit weight.
  double master_bytes() const { return master_bits == 32 ? 4 : (master_bits - 16) / 8.0; }
  double moment_bytes() const {
    return moment_bits == 8 ? 1 + 1.0 / kBlockNumel : moment_bits / 8.0;
  }

  int master_bits = 32;  ///< 32, 24 or 16
  int moment_bits = 32;  ///< 32, 16 or 8
};

}  // namespace tessera::kernels
