// The whole training loop, on any number of ranks:
//
//   tessera launch --ranks 2 -- example_training_loop

#include <tessera/tessera.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::nn::Sequential model(torch::nn::Linear(8, 64), torch::nn::GELU(),
                              torch::nn::Linear(64, 1));
  const auto config = tessera::Config::from_string(R"({
    "train_micro_batch_size_per_gpu": 32,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}
  })");
  auto engine = tessera::Engine::initialize(model, config);

  torch::manual_seed(engine.rank());  // Each rank draws its own batches.
  double mean_loss = 0;
  for (int step = 0; step < 100; ++step) {
    const torch::Tensor loss = engine.forward(
        [&](const torch::Tensor& x) { return torch::mse_loss(model->forward(x), x.sum(1, true)); },
        torch::randn({32, 8}));
    engine.backward(loss);
    engine.step();
    mean_loss = engine.world().all_reduce(loss.item<double>(), tessera::ReduceOp::mean);
  }
  if (engine.rank() == 0) std::cout << "the loss fell from about 8 to " << mean_loss << '\n';
  return mean_loss < 0.2 ? 0 : 1;
}
