#include "engine/optim/muon.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "tessera/error.h"

namespace tessera {
namespace {

// Brings every singular value of a matrix, or of each in a batch, near 1, by Jordan's quintic
// Newton-Schulz iteration.
at::Tensor newton_schulz(const at::Tensor& matrices) {
  constexpr int kRounds = 5;
  constexpr double kA = 3.4445;
  constexpr double kB = -4.7750;
  constexpr double kC = 2.0315;
  if (matrices.size(-2) > matrices.size(-1)) return newton_schulz(matrices.mT()).mT();

  const bool batched = matrices.dim() > 2;
  const auto add_product = [batched](const at::Tensor& term, const at::Tensor& left,
                                     const at::Tensor& right, double beta, double alpha) {
    return batched ? at::baddbmm(term, left, right, beta, alpha)
                   : at::addmm(term, left, right, beta, alpha);
  };
  const at::Tensor norms = batched ? matrices.norm(2, {1, 2}, /*keepdim=*/true) : matrices.norm();
  at::Tensor x = matrices.div(norms.add(1e-7));
  // Elsewhere, 16-bit products are the slow ones.
  if (x.is_cuda() && x.scalar_type() != at::kDouble) x = x.to(at::kBFloat16);
  for (int round = 0; round < kRounds; ++round) {
    const at::Tensor gram = x.matmul(x.mT());
    x = add_product(x, add_product(gram, gram, gram, kB, kC), x, kA, 1);
  }
  return x;
}

at::Tensor as_matrices(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  return tensor.dim() == 4 ? tensor.flatten(1) : tensor.flatten(0, -3);
}

void orthogonal_step(const at::Tensor& parameter, Moments& moments, const MuonOptions& options) {
  const at::Tensor& gradient = parameter.grad();
  if (!moments.exp_avg().defined()) moments.exp_avg(at::zeros_like(gradient));
  moments.exp_avg_sq(at::Tensor());
  moments.exp_avg().lerp_(gradient, 1 - options.beta1);
  const at::Tensor nesterov = as_matrices(gradient.lerp(moments.exp_avg(), options.beta1));
  // Of a filter too, DeepSpeed takes the last two dimensions.
  const double aspect =
      static_cast<double>(parameter.size(-2)) / static_cast<double>(parameter.size(-1));
  parameter.add_(newton_schulz(nesterov).reshape(parameter.sizes()),
                 -options.lr * std::sqrt(std::max(1.0, aspect)));
}

void adam_step(const at::Tensor& parameter, Moments& moments, const MuonOptions& options) {
  // One that comes from a group of matrices has no variance that would fit its count of steps.
  if (!moments.exp_avg_sq().defined()) moments.step(1).exp_avg(at::Tensor());
  const at::Tensor gradient = options.decoupled_decay
                                  ? parameter.grad()
                                  : parameter.grad().add(parameter, options.weight_decay);
  advance_moments(moments, gradient, options.beta1, options.beta2);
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
  if ((options.orthogonalize || options.decoupled_decay) && options.weight_decay != 0) {
    parameter.mul_(1 - options.lr * options.weight_decay);
  }
  (options.orthogonalize ? orthogonal_step : adam_step)(parameter, moments, options);
}

}  // namespace tessera
