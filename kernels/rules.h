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
/// estimate all read this. Each buffer is in full precision, has the parameter's size, and is zero
/// before step 1.
struct StateSpec {
  bool uses(int slot) const { return names.at(slot) != nullptr; }
  int buffers() const;

  /// LibTorch's names, or null. A buffer keeps its slot whether or not the earlier ones are in use.
  std::array<const char*, kStateSlots> names = {};
};

StateSpec state_spec(const Rule& rule);

}  // namespace tessera::kernels
