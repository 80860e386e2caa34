#include "engine/optim/moments.h"

#include <ATen/ops/zeros_like.h>

namespace tessera {

void advance_moments(Moments& moments, const at::Tensor& gradient, double beta1, double beta2) {
  if (!moments.exp_avg().defined()) moments.exp_avg(at::zeros_like(gradient));
  if (!moments.exp_avg_sq().defined()) moments.exp_avg_sq(at::zeros_like(gradient));
  moments.exp_avg().mul_(beta1).add_(gradient, 1 - beta1);
  moments.exp_avg_sq().mul_(beta2).addcmul_(gradient, gradient, 1 - beta2);
}

}  // namespace tessera
