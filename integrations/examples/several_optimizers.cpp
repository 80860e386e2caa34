// Pruning with three optimizers in one engine: one for the model, one for gates on its inputs, and
// one that raises a Lagrange multiplier while too many gates are open.
//
//   tessera launch --ranks 2 -- example_several_optimizers

#include <tessera/tessera.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::nn::Linear model(8, 1);
  const auto pruning = std::make_shared<torch::nn::Module>();
  const torch::Tensor gates = pruning->register_parameter("gates", torch::full({8}, 2.0));
  const torch::Tensor multiplier = pruning->register_parameter("multiplier", torch::zeros({}));

  const auto config = tessera::Config::from_string(R"({
    "train_micro_batch_size_per_gpu": 32,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.03, "weight_decay": 0.2}},
    "zero_optimization": {"stage": 2},
    "tessera": {"optimizers": {
      "gates": {"match": ["pruning.gates"], "optimizer": {"type": "Adam", "params": {"lr": 0.05}}}
    }}
  })");
  auto engine = tessera::Engine::initialize(
      model, config,
      {.modules = {{"pruning", pruning}},
       .optimizers = {
           {.name = "multiplier",
            .optimizer = std::make_shared<torch::optim::SGD>(std::vector{multiplier}, 0.01),
            .maximize = true}}});

  torch::manual_seed(engine.rank());
  for (int step = 0; step < 300; ++step) {
    const auto loss = [&](const torch::Tensor& x) {
      const torch::Tensor target = x.slice(1, 0, 2).sum(1, true);  // Only two inputs matter.
      // Until they get gradients, the other two optimizers do nothing.
      if (step < 50) return torch::mse_loss(model(x), target);
      const torch::Tensor open = gates.sigmoid();
      return torch::mse_loss(model(x * open), target) + multiplier * (open.mean() - 0.25);
    };
    engine.backward(engine.forward(loss, torch::randn({32, 8})));
    engine.step();
  }
  const torch::Tensor open = engine.get_parameter("pruning.gates").gt(0);
  if (engine.rank() == 0) std::cout << "inputs kept: " << open.nonzero().t() << '\n';
  return open.equal(torch::arange(8).lt(2)) ? 0 : 1;
}
