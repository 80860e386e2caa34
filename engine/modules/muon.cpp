#include "engine/modules/muon.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "tessera/error.h"

namespace tessera {
namespace {

// Brings every singular value near 1, by Jordan's quintic Newton-Schulz iteration.
at::Tensor newton_schulz(const at::Tensor& matrix) {
  constexpr int kRounds = 5;
  constexpr double kA = 3.4445;
  constexpr double kB = -4.7750;
  constexpr double kC = 2.0315;
  if (matrix.size(0) > matrix.size(1)) return newton_schulz(matrix.t()).t();

  at::Tensor x = matrix.div(matrix.norm().add(1e-7));
  if (x.is_cuda()) x = x.to(at::kBFloat16);  // Elsewhere, 16-bit products are the slow ones.
  for (int round = 0; round < kRounds; ++round) {
    const at::Tensor gram = x.mm(x.t());
    x = at::addmm(x, at::addmm(gram, gram, gram, kB, kC), x, kA);
  }
  return x;
}

void orthogonal_step(const at::Tensor& parameter, Moments& moments, const MuonOptions& options) {
  const at::Tensor& gradient = parameter.grad();
  if (!moments.exp_avg().defined()) moments.exp_avg(at::zeros_like(gradient));
  moments.exp_avg().lerp_(gradient, 1 - options.beta1);
  const at::Tensor nesterov = gradient.lerp(moments.exp_avg(), options.beta1).flatten(1);
  const double aspect =
      static_cast<double>(nesterov.size(0)) / static_cast<double>(nesterov.size(1));
  parameter.add_(newton_schulz(nesterov).reshape(parameter.sizes()),
                 -options.lr * std::sqrt(std::max(1.0, aspect)));
}

void adam_step(const at::Tensor& parameter, Moments& moments, const MuonOptions& options) {
  advance_moments(moments, parameter.grad(), options.beta1, options.beta2);
  const auto correction = [&](double beta) {
    return options.bias_correction ? 1 - std::pow(beta, moments.step()) : 1;
  };
  const at::Tensor deviation =
      moments.exp_avg_sq().div(correction(options.beta2)).sqrt_().add_(options.eps);
  parameter.addcdiv_(moments.exp_avg(), deviation, -options.lr / correction(options.beta1));
}

}  // namespace

MuonOptions MuonOptions::for_matrices(const config::MuonSettings& settings) {
  MuonOptions options(settings.adam);
  options.orthogonalize = true;
  options.lr = settings.lr;
  options.beta1 = settings.momentum;
  return options;
}

MuonOptions MuonOptions::for_others(const config::MuonSettings& settings) {
  return MuonOptions(settings.adam);
}

void Muon::update(const at::Tensor& parameter, Moments& moments, const MuonOptions& options) {
  if (options.orthogonalize && parameter.dim() < 2) {
    throw UsageError("Muon cannot orthogonalize a tensor of " + std::to_string(parameter.dim()) +
                     " dimensions; put it in a group that AdamW updates.");
  }
  if (options.weight_decay != 0) parameter.mul_(1 - options.lr * options.weight_decay);
  (options.orthogonalize ? orthogonal_step : adam_step)(parameter, moments, options);
}

}  // namespace tessera
