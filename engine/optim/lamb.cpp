#include "engine/optim/lamb.h"

#include <ATen/ops/where.h>

#include <cmath>

namespace tessera {

LambOptions::LambOptions(const config::LambSettings& settings)
    : MomentOptions(settings.adam),
      eps_inside_sqrt(settings.eps_inside_sqrt),
      max_coeff(settings.max_coeff),
      min_coeff(settings.min_coeff) {}

void Lamb::update(const at::Tensor& parameter, Moments& moments, const LambOptions& options) {
  advance_moments(moments, parameter.grad(), options.beta1, options.beta2);
  const at::Tensor& variance = moments.exp_avg_sq();
  const at::Tensor deviation = options.eps_inside_sqrt ? variance.add(options.eps).sqrt_()
                                                       : variance.sqrt().add_(options.eps);
  const at::Tensor direction =
      moments.exp_avg().div(deviation).add_(parameter, options.weight_decay);

  const at::Tensor weight_norm = parameter.norm();
  const at::Tensor direction_norm = direction.norm();
  const at::Tensor trust =
      at::where(weight_norm.eq(0).logical_or(direction_norm.eq(0)), 1,
                weight_norm.div(direction_norm).clamp(options.min_coeff, options.max_coeff));

  double rate = options.lr;
  if (options.bias_correction) {
    rate *= std::sqrt(1 - std::pow(options.beta2, moments.step())) /
            (1 - std::pow(options.beta1, moments.step()));
  }
  parameter.addcmul_(direction, trust, -rate);
}

}  // namespace tessera
