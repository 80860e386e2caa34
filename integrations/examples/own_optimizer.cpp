// An optimizer and a scheduler of your own, under ZeRO with offload:
//
//   tessera launch --ranks 2 -- example_own_optimizer

#include <tessera/tessera.h>
#include <torch/torch.h>

#include <iostream>

namespace {

/// Moves each tensor by its rate, whatever the size of its gradient. That takes whole tensors,
/// which the engine brings together for it. It treats each on its own, so the ranks share the work.
struct NormalizedSgd : torch::optim::Optimizer, tessera::PerTensorOptimizer {
  NormalizedSgd(const std::vector<torch::optim::OptimizerParamGroup>& groups, double lr)
      : Optimizer(groups, std::make_unique<torch::optim::SGDOptions>(lr)) {}

  torch::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const auto& group : param_groups()) {
      for (const torch::Tensor& p : group.params()) {
        if (p.grad().defined())
          p.sub_(p.grad() / (p.grad().norm() + 1e-12), group.options().get_lr());
      }
    }
    return {};
  }
};

}  // namespace

int main() {
  torch::nn::Linear model(8, 1);
  const auto config = tessera::Config::from_string(R"({
    "train_micro_batch_size_per_gpu": 32,
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}
  })");
  auto engine = tessera::Engine::initialize(
      model, config,
      {.optimizer = [](const auto& groups) { return std::make_shared<NormalizedSgd>(groups, 0.2); },
       .scheduler =
           [](torch::optim::Optimizer& optimizer) {
             return std::make_shared<torch::optim::StepLR>(optimizer, /*step_size=*/20,
                                                           /*gamma=*/0.5);
           },
       .parameter_groups = {{.kinds = {tessera::ParameterKind::bias}, .lr_mult = 0.1}}});
  if (engine.rank() == 0) std::cout << engine.parameter_table();

  torch::manual_seed(engine.rank());
  for (int step = 0; step < 100; ++step) {
    engine.backward(engine.forward(
        [&](const torch::Tensor& x) { return torch::mse_loss(model(x), x.sum(1, true)); },
        torch::randn({32, 8})));
    engine.step();  // Clips, and steps the optimizer and then the scheduler.
  }
  const auto error = (engine.get_parameter("weight") - 1).abs().max().item<double>();
  if (engine.rank() == 0) std::cout << "every weight is within " << error << " of 1\n";
  return error < 0.05 ? 0 : 1;
}
