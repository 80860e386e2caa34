#include "tests/kernels/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tessera::kernels::reference {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

struct Format {
  int exponent_bits;
  int mantissa_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  uint32_t infinity() const { return sign() - (1U << mantissa_bits); }
  /// Subnormals have that of the smallest normal number.
  int exponent(double value) const { return std::max(std::ilogb(value), 1 - bias()); }
};

Format format_of(Dtype dtype) {
  if (dtype == Dtype::fp32) return {8, 23};
  return dtype == Dtype::bf16 ? Format{8, 7} : Format{5, 10};
}

void take_step(const Adam& r, double t, double g, Element& e) {
  auto& [m, v, v_max] = e.state;
  if (r.decoupled_decay) {
    e.weight -= r.lr * r.weight_decay * e.weight;
  } else {
    g += r.weight_decay * e.weight;
  }
  m += (1 - r.beta1) * (g - m);
  v += (1 - r.beta2) * (g * g - v);
  if (r.amsgrad) v_max = std::max(v_max, v);
  double m_hat = m;
  double v_hat = r.amsgrad ? v_max : v;
  if (r.bias_correction) {
    m_hat /= 1 - std::pow(r.beta1, t);
    v_hat /= 1 - std::pow(r.beta2, t);
  }
  e.weight -= r.lr * m_hat / (std::sqrt(v_hat) + r.eps);
}

void take_step(const Sgd& r, double t, double g, Element& e) {
  g += r.weight_decay * e.weight;
  if (r.momentum != 0) {
    double& b = e.state[0];
    b = t == 1 ? g : r.momentum * b + (1 - r.dampening) * g;
    g = r.nesterov ? g + r.momentum * b : b;
  }
  e.weight -= r.lr * g;
}

void take_step(const Lion& r, double /*t*/, double g, Element& e) {
  double& m = e.state[0];
  const double c = r.beta1 * m + (1 - r.beta1) * g;
  e.weight -= r.lr * ((c == 0 ? 0 : std::copysign(1, c)) + r.weight_decay * e.weight);
  m += (1 - r.beta2) * (g - m);
}

void take_step(const Adagrad& r, double t, double g, Element& e) {
  g += r.weight_decay * e.weight;
  if (t == 1) e.state[0] += r.initial_accumulator_value;
  e.state[0] += g * g;
  e.weight -= r.lr / (1 + (t - 1) * r.lr_decay) * g / (std::sqrt(e.state[0]) + r.eps);
}

void take_step(const RmsProp& r, double /*t*/, double g, Element& e) {
  auto& [v, b, mean] = e.state;
  g += r.weight_decay * e.weight;
  v += (1 - r.alpha) * (g * g - v);
  if (r.centered) mean += (1 - r.alpha) * (g - mean);
  double move = g / (std::sqrt(r.centered ? v - mean * mean : v) + r.eps);
  if (r.momentum > 0) move = b = r.momentum * b + move;
  e.weight -= r.lr * move;
}

}  // namespace

double decode(uint32_t bits, Dtype dtype) {
  const Format f = format_of(dtype);
  if ((bits & f.sign()) != 0) return -decode(bits - f.sign(), dtype);
  if (bits >= f.infinity()) return bits == f.infinity() ? kInfinite : std::nan("");
  const int field = std::max(static_cast<int>(bits >> f.mantissa_bits), 1);
  return std::ldexp(bits - ((field - 1) << f.mantissa_bits), field - f.bias() - f.mantissa_bits);
}

double nearest(double value, Dtype dtype) {
  if (!std::isfinite(value)) return value;
  const Format f = format_of(dtype);
  const double spacing = std::ldexp(1, f.exponent(value) - f.mantissa_bits);
  const double result = std::nearbyint(value / spacing) * spacing;
  return f.exponent(result) > f.bias() ? std::copysign(kInfinite, value) : result;
}

uint32_t encode(double value, Dtype dtype) {
  const Format f = format_of(dtype);
  if (std::isnan(value)) return f.sign() - 1;
  if (std::signbit(value)) return f.sign() + encode(-value, dtype);
  value = nearest(value, dtype);
  if (std::isinf(value)) return f.infinity();
  const int exponent = f.exponent(value);
  return static_cast<uint32_t>(std::ldexp(value, f.mantissa_bits - exponent)) +
         ((exponent + f.bias() - 1) << f.mantissa_bits);
}

Element updated(Element element, double gradient, const Rule& rule, int64_t step) {
  std::visit([&](const auto& r) { take_step(r, static_cast<double>(step), gradient, element); },
             rule);
  return element;
}

std::vector<Rule> all_rules() {
  // Far from the defaults, so that every term shows in a few steps.
  const double lr = 0.05;
  const double eps = 0.01;
  std::vector<Rule> rules;
  for (const double decay : {0.0, 0.25}) {
    rules.emplace_back(Lion{lr, 0.75, 0.5, decay});
    rules.emplace_back(Sgd{.lr = lr, .weight_decay = decay});
    for (const bool a : {false, true}) {
      rules.emplace_back(Sgd{lr, 0.8, a ? 0.3 : 0, decay, false});
      for (const bool b : {false, true}) {
        rules.emplace_back(Adagrad{lr, a ? 0.2 : 0, decay, b ? 0.4 : 0, eps});
        rules.emplace_back(RmsProp{lr, 0.9, eps, decay, a ? 0.6 : 0, b});
        for (const bool c : {false, true}) {
          rules.emplace_back(Adam{lr, 0.8, 0.7, eps, decay, a, b, c});
        }
      }
    }
    rules.emplace_back(Sgd{lr, 0.8, 0, decay, true});
  }
  return rules;
}

}  // namespace tessera::kernels::reference
