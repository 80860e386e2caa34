#include <gtest/gtest.h>
#include <torch/torch.h>

#include <tuple>
#include <vector>

#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

namespace nn = torch::nn;

constexpr int64_t kWidth = 8;

struct EveryLayer : nn::Module {
  at::Tensor loss(const at::Tensor& tokens) {
    at::Tensor x = norm(embedding(tokens));
    x = batch_norm(convolution(x.unsqueeze(1))).relu().mean(1);
    x = torch::softmax(x.matmul(x.transpose(1, 2)) / 4, -1).matmul(x);
    x = torch::dropout(torch::gelu(linear(x)), 0.5, /*train=*/true).tanh();
    if (x.scalar_type() == torch::kFloat) x = encoder(std::get<0>(lstm(x)));
    const at::Tensor logits = x.matmul(embedding->weight.t()).flatten(0, 1).to(torch::kFloat);
    return nn::functional::cross_entropy(logits, tokens.flatten()) +
           torch::mse_loss(x, torch::ones_like(x));
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(11, kWidth));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Conv2d convolution =
      register_module("convolution", nn::Conv2d(nn::Conv2dOptions(1, 2, 3).padding(1)));
  nn::BatchNorm2d batch_norm = register_module("batch_norm", nn::BatchNorm2d(2));
  nn::Linear linear = register_module("linear", nn::Linear(kWidth, kWidth));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(kWidth, kWidth));
  nn::TransformerEncoderLayer encoder = register_module(
      "encoder", nn::TransformerEncoderLayer(
                     nn::TransformerEncoderLayerOptions(kWidth, 2).dim_feedforward(16).dropout(0)));
};

// How far five steps move the weights, followed by the running variance.
at::Tensor training_effect(c10::Device device, at::ScalarType dtype) {
  torch::manual_seed(1);
  EveryLayer model;
  model.to(device, dtype);
  const auto weights = [&] {
    return nn::utils::parameters_to_vector(model.parameters()).detach().cpu().to(torch::kFloat);
  };
  const at::Tensor initial = weights();
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  for (int step = 0; step < 5; ++step) {
    optimizer.zero_grad();
    model.loss(torch::randint(11, {3, 5}, torch::kLong).to(device)).backward();
    optimizer.step();
  }
  EXPECT_GT((weights() - initial).abs().max().item<float>(), 0.01);
  return torch::cat({weights() - initial, model.batch_norm->running_var.cpu().to(torch::kFloat)});
}

TEST(SimulatedOperators, AModelTrainsToTheWeightsOfTheCpu) {
  // Only the fp32 model has the LSTM, whose sums run in another order on an accelerator.
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
    const at::Tensor gap =
        training_effect(simulated_device(), dtype) - training_effect(torch::kCPU, dtype);
    EXPECT_LE(gap.abs().max().item<float>(), dtype == torch::kFloat ? 1e-5 : 0) << dtype;
  }
}

template <typename Optimizer>
void expect_same_updates() {
  std::vector<at::Tensor> results;
  for (const c10::Device device : {c10::Device(torch::kCPU), simulated_device()}) {
    const at::Tensor weight = torch::linspace(-1, 2, 7, device).requires_grad_();
    Optimizer optimizer(std::vector{weight}, {0.1});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      weight.pow(4).sum(torch::kDouble).backward();
      nn::utils::clip_grad_norm_(weight, 1.0);
      optimizer.step();
    }
    results.push_back(weight.detach().cpu());
  }
  EXPECT_TRUE(results[0].equal(results[1])) << results[0] << results[1];
}

TEST(SimulatedOperators, OptimizersUpdateAsOnTheCpu) {
  expect_same_updates<torch::optim::Adam>();
  expect_same_updates<torch::optim::AdamW>();
  expect_same_updates<torch::optim::Adagrad>();
  expect_same_updates<torch::optim::RMSprop>();
}

TEST(SimulatedOperators, ViewsShareMemory) {
  const at::Tensor base = torch::zeros({6}, simulated_device());
  base.view({2, 3}).select(1, 0).fill_(1);
  base.as_strided({2}, {3}, 1).fill_(2);
  base.view(torch::kInt).narrow(0, 2, 1).fill_(0x40400000);
  torch::empty({0}, base.options()).set_(base.storage(), 5, {1}, {1}).fill_(4);
  EXPECT_TRUE(base.cpu().equal(torch::tensor({1.F, 2.F, 3.F, 1.F, 2.F, 4.F})));
  EXPECT_TRUE(torch::empty({0}, base.options()).set_(base).is_set_to(base));
  EXPECT_EQ(base.alias().set_().storage().device(), simulated_device());
}

TEST(SimulatedOperators, ResizingKeepsTheContents) {
  const at::Tensor tensor = torch::arange(3, simulated_device());
  tensor.resize_({1000});
  EXPECT_TRUE(tensor.narrow(0, 0, 3).cpu().equal(torch::arange(3)));
}

TEST(SimulatedOperators, ShapesMayDependOnData) {
  const at::Tensor tensor = torch::arange(5, simulated_device());
  EXPECT_TRUE(tensor.index({tensor > 2}).cpu().equal(torch::tensor({3, 4})));
  EXPECT_TRUE(tensor.index({torch::tensor({4, 0})}).cpu().equal(torch::tensor({4, 0})));
}

TEST(SimulatedOperators, SetDataCrossesDevices) {
  const at::Tensor weight = torch::ones({2}).requires_grad_();
  weight.set_data(torch::full({2}, 3.F, simulated_device()));
  EXPECT_EQ(weight.device(), simulated_device());
  EXPECT_EQ(weight.sum().item<float>(), 6);
  weight.set_data(torch::ones({2}));
  EXPECT_TRUE(weight.is_cpu());
}

TEST(SimulatedOperators, ScalarsPromoteAsOnTheCpu) {
  const at::Tensor half = torch::ones({}, torch::dtype(torch::kHalf).device(simulated_device()));
  const at::Tensor product = half * 2.5;
  EXPECT_EQ(product.scalar_type(), torch::kHalf);
  EXPECT_EQ(product.item<float>(), 2.5);
}

}  // namespace
}  // namespace tessera::testing
