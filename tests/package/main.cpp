// A user's program, for the projects that are built outside the checkout.

#include <ATen/ops/randn.h>
#include <tessera/engine.h>
#include <torch/nn/module.h>

#include <iostream>
#include <memory>

int main() {
  const auto model = std::make_shared<torch::nn::Module>();
  const at::Tensor weight = model->register_parameter("weight", at::randn({8}));
  auto engine = tessera::Engine::initialize(model, tessera::Config::from_string(R"({
    "train_micro_batch_size_per_gpu": 32,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
    "zero_optimization": {"stage": 2}
  })"));
  const auto error = [&](const at::Tensor& x) { return (x.mv(weight) - x.sum(1)).square().mean(); };
  for (int step = 0; step < 200; ++step) {
    engine.backward(engine.forward(error, at::randn({32, 8})));
    engine.step();
  }
  const bool learned = (weight - 1).abs().max().item<double>() < 0.05;
  if (learned && engine.rank() == 0)
    std::cout << "learned on " << engine.world_size() << " ranks\n";
  return learned ? 0 : 1;
}
