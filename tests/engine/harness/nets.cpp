#include "tests/engine/harness/nets.h"

#include <ATen/CPUGeneratorImpl.h>

namespace tessera::testing {
namespace {

at::Generator generator_of(const Batch& batch, int salt) {
  return at::detail::createCPUGenerator((batch.step * 1000 + batch.slot) * 100 + salt + 1);
}

}  // namespace

at::Tensor Batch::normal(at::IntArrayRef sizes, int salt) const {
  return at::randn(sizes, generator_of(*this, salt)).to(dtype).to(device);
}

at::Tensor Batch::tokens(int64_t vocabulary, at::IntArrayRef sizes, int salt) const {
  return at::randint(vocabulary, sizes, generator_of(*this, salt)).to(device);
}

at::Tensor mean_square(const at::Tensor& error) {
  return error.to(at::promoteTypes(error.scalar_type(), at::kFloat)).square().mean();
}

std::vector<at::Tensor> Net::distinct_parameters() const {
  std::vector<at::Tensor> distinct;
  for (const at::Tensor& each : parameters()) {
    const auto same = [&](const at::Tensor& other) { return other.is_same(each); };
    if (std::ranges::none_of(distinct, same)) distinct.push_back(each);
  }
  return distinct;
}

Mlp::Mlp(const std::vector<int64_t>& widths) {
  for (size_t i = 0; i + 1 < widths.size(); ++i) {
    layers.emplace_back(
        register_module(std::to_string(i), torch::nn::Linear(widths[i], widths[i + 1])));
  }
}

at::Tensor Mlp::forward(at::Tensor x) {
  for (torch::nn::Linear& layer : layers) x = layer(x).tanh();
  return x;
}

at::Tensor Mlp::loss(const Batch& batch) {
  const at::Tensor x = batch.normal({4, layers.front()->options.in_features()});
  const at::Tensor y = route ? route(*this, x, batch) : forward(x);
  return mean_square(y - batch.normal(y.sizes(), 1));
}

Oddities::Oddities() {
  tied = register_parameter("tied", in->weight);
  scalar = register_parameter("scalar", at::scalar_tensor(1.5));
  empty = register_parameter("empty", at::zeros({0, 8}));
  transposed = register_parameter("transposed", at::randn({5, 11}).mul(0.3).t());
  strided = register_parameter("strided", at::randn({10}).slice(0, 0, 10, 2));
  register_module("in", in);
  register_module("wide", wide);
  register_module("frozen", frozen);
  register_module("unused", unused);
  for (const at::Tensor& each : frozen->parameters()) each.set_requires_grad(false);
}

at::Tensor Oddities::loss(const Batch& batch) {
  const at::Tensor x = batch.normal({4, 7});
  const at::Tensor hidden = wide(in(x).tanh()).tanh();
  const at::Tensor y = frozen(hidden).mm(transposed) * scalar + strided;
  return mean_square(y - batch.normal({4, 5}, 1)) + mean_square(hidden.mm(tied) - x) + empty.sum();
}

Probe::Probe(const std::vector<int64_t>& sizes) {
  for (const int64_t size : sizes) {
    weights.push_back(register_parameter(c10::str("p", weights.size()), at::ones({size})));
  }
}

at::Tensor Probe::loss(const std::vector<at::Tensor>& gradients) {
  at::Tensor sum = at::zeros({}, weights[0].device());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    sum = sum + (weights[i].to(at::kFloat) * gradients[i].to(sum.device())).sum();
  }
  return sum;
}

}  // namespace tessera::testing
