#include "tessera/recompute.h"

#include <ATen/autocast_mode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <tuple>
#include <vector>

#include "engine/recompute/autocast.h"
#include "engine/recompute/recomputing.h"
#include "tessera/error.h"
#include "tests/modules/counted_memory.h"
#include "tests/support/simulated_device.h"
#include "zero/intercept/intercept.h"

namespace tessera {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Calls a function directly, or through a checkpoint.
struct Caller {
  auto operator()(const auto& fn, const auto&... inputs) const {
    return checkpointed ? checkpoint(fn, inputs...) : fn(inputs...);
  }
  bool checkpointed;
};

auto forward_of(const nn::Sequential& layers) {
  return [layers](const Tensor& x) { return layers.ptr()->forward(x); };
}

// `train` runs forward and backward on a model with dropout and running statistics. With and
// without checkpoints, it must leave the same gradients, buffers and generator, bit for bit.
void expect_as_plain(const std::function<void(Caller, nn::Sequential, Tensor)>& train) {
  std::vector<Tensor> outcomes[2];
  for (const bool checkpointed : {false, true}) {
    torch::manual_seed(3);
    nn::Sequential model(nn::Linear(8, 16), nn::BatchNorm1d(16), nn::ReLU(nn::ReLUOptions(true)),
                         nn::Dropout(0.4), nn::Linear(16, 8), nn::Tanh());
    const Tensor x = torch::randn({6, 8}, torch::requires_grad());
    train({checkpointed}, model, x);
    auto& outcome = outcomes[checkpointed];
    for (const Tensor& weight : model->parameters()) outcome.push_back(weight.grad());
    for (const Tensor& buffer : model->buffers()) outcome.push_back(buffer);
    if (x.grad().defined()) outcome.push_back(x.grad());
    outcome.push_back(torch::rand({4}));
  }
  ASSERT_EQ(outcomes[0].size(), outcomes[1].size());
  for (size_t i = 0; i < outcomes[0].size(); ++i) {
    EXPECT_TRUE(torch::equal(outcomes[0][i], outcomes[1][i])) << "tensor " << i;
  }
}

TEST(AutocastScope, NestsAndKeepsCastsUntilTheOutermostEnds) {
  const Tensor weight = torch::ones({32, 32}, torch::requires_grad());
  const auto product_dtype = [&] { return weight.mm(weight).scalar_type(); };
  const testing::CountedMemory memory;
  {
    const AutocastScope on(at::kCPU, at::kHalf, /*cache=*/true);
    EXPECT_EQ(product_dtype(), at::kHalf);
    {
      const AutocastScope off(at::kCPU, std::nullopt, /*cache=*/false);
      EXPECT_EQ(product_dtype(), at::kFloat);
    }
    EXPECT_EQ(memory.live(), weight.numel() * 2);
    EXPECT_EQ(product_dtype(), at::kHalf);
  }
  EXPECT_EQ(memory.live(), 0);
  EXPECT_EQ(product_dtype(), at::kFloat);
  EXPECT_EQ(at::autocast::get_autocast_dtype(at::kCPU), at::kBFloat16);
}

TEST(Checkpoint, MatchesPlainWhenALayerRunsTwice) {
  expect_as_plain([](Caller call, const nn::Sequential& model, const Tensor& x) {
    const Tensor y = call(forward_of(model), call(forward_of(model), x));
    (y * torch::randn_like(y)).sum().backward();
  });
}

TEST(Checkpoint, MatchesPlainWhenNestedAndRetained) {
  expect_as_plain([](Caller call, const nn::Sequential& model, const Tensor& x) {
    const auto outer = [=](const Tensor& h) {
      return call(forward_of(model), call(forward_of(model), h.sin()).exp()).cos();
    };
    const Tensor loss = call(outer, x).square().sum();
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    EXPECT_THROW(loss.backward(), c10::Error);
  });
}

TEST(Checkpoint, MatchesPlainWithIntegersAndNoInputThatNeedsAGradient) {
  expect_as_plain([](Caller call, const nn::Sequential& model, const Tensor& x) {
    const auto fn = [&](const Tensor& h, const Tensor& rows, const Tensor& /*absent*/) {
      const Tensor y = forward_of(model)(h.index_select(0, rows));
      return std::tuple(y, y.argmax(1), 7);
    };
    const auto [y, best, seven] = call(fn, x.detach(), torch::tensor({0, 5, 2, 2}), Tensor());
    (y.gather(1, best.unsqueeze(1)) * seven).sum().backward();
  });
}

TEST(Checkpoint, MatchesPlainWithoutInputs) {
  expect_as_plain([](Caller call, const nn::Sequential& model, const Tensor& x) {
    call([&] { return forward_of(model)(x); }).sum().backward();
  });
}

TEST(Checkpoint, MatchesPlainUnderAutocastThatEndsBeforeBackward) {
  expect_as_plain([](Caller call, const nn::Sequential& model, const Tensor& x) {
    Tensor y;
    {
      const AutocastScope autocast(at::kCPU, at::kBFloat16, /*cache=*/true);
      y = call(forward_of(model), x);
    }
    EXPECT_EQ(y.scalar_type(), at::kBFloat16);
    y.sum().backward();
    EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
  });
}

TEST(Checkpoint, MatchesPlainWithAGradientPenaltyAroundOrInsideIt) {
  const auto penalty = [](const Tensor& y, const Tensor& x) {
    return torch::autograd::grad({y.sum()}, {x}, {}, true, /*create_graph=*/true)[0].square().sum();
  };
  expect_as_plain([&](Caller call, const nn::Sequential& model, const Tensor& x) {
    penalty(call(forward_of(model), x), x).backward();
    call([&](const Tensor& h) { return penalty(forward_of(model)(h), h); }, x).backward();
  });
}

TEST(Checkpoint, KeepsNoActivationEvenWhenNestedOrRetained) {
  const Tensor x = torch::randn({1 << 18}, torch::requires_grad());
  const auto inner = [](const Tensor& h) { return h.sin().exp().tanh(); };
  const auto outer = [&](const Tensor& h) { return checkpoint(inner, h.cos()).sin().sum(); };
  const auto activation = static_cast<int64_t>(x.nbytes());
  const testing::CountedMemory memory;
  {
    const Tensor loss = checkpoint(outer, x);
    EXPECT_LT(memory.live(), activation / 10);
    loss.backward({}, /*retain_graph=*/true);
    x.mutable_grad().reset();
    EXPECT_LT(memory.live(), activation / 10);
  }
  EXPECT_EQ(memory.live(), 0);
  const Tensor plain = inner(x).sum();
  EXPECT_GE(memory.live(), 2 * activation);
}

TEST(Checkpoint, RunsOnceMorePerBackwardAndSaysSo) {
  std::vector<bool> runs;
  const auto fn = [&](const Tensor& h) {
    runs.push_back(is_recomputing());
    return h.sin().exp().cos();
  };
  const Tensor x = torch::ones({2}, torch::requires_grad());
  checkpoint(fn, x).sum().backward();
  const torch::NoGradGuard no_grad;
  EXPECT_FALSE(checkpoint(fn, x).requires_grad());
  EXPECT_THAT(runs, ElementsAre(false, true, false));
}

TEST(Checkpoint, LeavesInterceptionOnForTheSecondRun) {
  static int recomputed_operators = 0;
  const Tensor x = torch::ones({2}, torch::requires_grad());
  const zero::InterceptOperators intercept([](const zero::OperatorCall& call) {
    recomputed_operators += is_recomputing() && call.op.schema().name() == "aten::erf";
    call.proceed();
  });
  checkpoint([](const Tensor& h) { return h.erf(); }, x).sum().backward();
  EXPECT_EQ(recomputed_operators, 1);
}

TEST(Checkpoint, CanKeepItsInputsOnTheHost) {
  const c10::Device device = testing::simulated_device();
  const Tensor x = torch::randn({4096}).to(device).requires_grad_();
  const auto fn = [](const Tensor& h) { return h.sin().exp().sum(); };
  const Tensor expected = torch::autograd::grad({fn(x + 1)}, {x})[0].cpu();
  for (const bool on_host : {false, true}) {
    const int64_t before = testing::simulated_counters().live_bytes;
    const Tensor loss = checkpoint({.inputs_on_host = on_host}, fn, x + 1);
    EXPECT_GT(loss.item<float>(), 0);
    EXPECT_EQ(testing::simulated_counters().live_bytes - before < expected.numel() * 4, on_host);
    EXPECT_TRUE(torch::equal(torch::autograd::grad({loss}, {x})[0].cpu(), expected));
  }
}

TEST(Checkpoint, RefusesAnInputOrAWeightThatChangedBeforeBackward) {
  const Tensor weight = torch::ones({2}, torch::requires_grad());
  const Tensor x = torch::ones({2});
  const auto fn = [&](const Tensor& h) { return ((h + 1) * weight * weight).sum(); };
  Tensor loss = checkpoint(fn, x);
  x.mul_(2);
  EXPECT_THAT([&] { loss.backward(); }, ThrowsMessage<UsageError>(HasSubstr("an input was")));
  loss = checkpoint(fn, x);
  weight.detach().mul_(2);
  EXPECT_THAT([&] { loss.backward(); }, ThrowsMessage<UsageError>(HasSubstr("a weight")));
}

TEST(Checkpoint, RefusesAFunctionThatDoesDifferentWorkAndRestoresTheGenerator) {
  nn::Sequential model(nn::Linear(4, 4), nn::Dropout(0.5), nn::Tanh());
  const Tensor loss = checkpoint(forward_of(model), torch::ones({3, 4})).sum();
  model->eval();
  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_THAT([&] { loss.backward(); }, ThrowsMessage<UsageError>(HasSubstr("different work")));
  EXPECT_TRUE(torch::equal(state, at::detail::getDefaultCPUGenerator().get_state()));
  EXPECT_FALSE(is_recomputing());
}

}  // namespace
}  // namespace tessera
