#include "kernels/prepared.h"

#include <cmath>

namespace tessera::kernels {
namespace {

template <class Real>
struct RoundedTo {
  static Real rounded(double value) { return static_cast<Real>(value); }
  static Blend<Real> blend_of(double beta) {
    return {.keep = rounded(beta), .take = rounded(1 - beta)};
  }
  static Decay<Real> coupled(double weight_decay) { return {.coupled = rounded(weight_decay)}; }
  static Decay<Real> decoupled(double weight_decay, double lr) {
    return {.keep = rounded(1 - lr * weight_decay)};
  }

  static AdamScalars<Real> scalars_of(const Adam& rule, double step) {
    const auto bias = [&](double beta) {
      return rule.bias_correction ? 1 - std::pow(beta, step) : 1;
    };
    return {.decay = rule.decoupled_decay ? decoupled(rule.weight_decay, rule.lr)
                                          : coupled(rule.weight_decay),
            .mean = blend_of(rule.beta1),
            .square = blend_of(rule.beta2),
            .rate = rounded(rule.lr / bias(rule.beta1)),
            .root_scale = rounded(1 / std::sqrt(bias(rule.beta2))),
            .eps = rounded(rule.eps),
            .amsgrad = rule.amsgrad};
  }

  static SgdScalars<Real> scalars_of(const Sgd& rule, double step) {
    return {.decay = coupled(rule.weight_decay),
            .buffer = {.keep = rounded(rule.momentum), .take = rounded(1 - rule.dampening)},
            .rate = rounded(rule.lr),
            .has_momentum = rule.momentum != 0,
            .first_step = step == 1,
            .nesterov = rule.nesterov};
  }

  static LionScalars<Real> scalars_of(const Lion& rule, double /*step*/) {
    return {.decay = decoupled(rule.weight_decay, rule.lr),
            .direction = blend_of(rule.beta1),
            .mean = blend_of(rule.beta2),
            .rate = rounded(rule.lr)};
  }

  static AdagradScalars<Real> scalars_of(const Adagrad& rule, double step) {
    return {.decay = coupled(rule.weight_decay),
            .initial_sum = step == 1 ? rounded(rule.initial_accumulator_value) : 0,
            .rate = rounded(rule.lr / (1 + (step - 1) * rule.lr_decay)),
            .eps = rounded(rule.eps)};
  }

  static RmsPropScalars<Real> scalars_of(const RmsProp& rule, double /*step*/) {
    return {.decay = coupled(rule.weight_decay),
            .average = blend_of(rule.alpha),
            .momentum = rounded(rule.momentum),
            .rate = rounded(rule.lr),
            .eps = rounded(rule.eps),
            .has_momentum = rule.momentum > 0,
            .centered = rule.centered};
  }
};

uint8_t master_bits_of(const UpdateJob& job) {
  if (job.master != nullptr) return 32;
  return job.corrections != nullptr ? 24 : 16;
}

}  // namespace

template <class Real>
ScalarsOf<Real> prepare(const Rule& rule, int64_t step) {
  const auto convert = [&](const auto& held) -> ScalarsOf<Real> {
    return RoundedTo<Real>::scalars_of(held, static_cast<double>(step));
  };
  return std::visit(convert, rule);
}

template ScalarsOf<float> prepare<float>(const Rule&, int64_t);
template ScalarsOf<double> prepare<double>(const Rule&, int64_t);

PreparedUpdate prepare(const UpdateJob& job) {
  const StateSpec spec = state_spec(job.rule);
  PreparedUpdate prepared{.scalars = prepare<float>(job.rule, job.step),
                          .numel = job.numel,
                          .gradient = job.gradient,
                          .master = job.master,
                          .weights = job.weights,
                          .corrections = job.corrections,
                          .exponents = job.exponents,
                          .gradient_weight = job.gradient_weight,
                          .gradient_scale = job.gradient_scale,
                          .random = job.random,
                          .master_bits = master_bits_of(job),
                          .moment_bits = static_cast<uint8_t>(spec.uses(0) ? job.moment_bits : 32),
                          .adopt_edits = job.adopt_edits && job.weights.data != nullptr};
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (spec.uses(slot)) prepared.state[slot] = job.state[slot];
  }
  return prepared;
}

}  // namespace tessera::kernels
