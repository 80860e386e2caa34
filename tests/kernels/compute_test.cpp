#include "offload/compute.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "offload/aten_kernels.h"
#include "tessera/error.h"
#include "tests/kernels/reference.h"

namespace tessera::offload {
namespace {

namespace optim = torch::optim;
using Optimizer = std::unique_ptr<optim::Optimizer>;

constexpr std::array kScalarTypes{at::kFloat, at::kBFloat16, at::kHalf};

template <class Class, class Options>
Optimizer make_optimizer(const at::Tensor& parameter, const Options& options) {
  return std::make_unique<Class>(std::vector{parameter}, options);
}

// LibTorch's optimizer for a rule, or null if it has none.

Optimizer stock(const kernels::Adam& r, const at::Tensor& p) {
  const auto filled = [&](auto options) {
    options.betas({r.beta1, r.beta2}).eps(r.eps).weight_decay(r.weight_decay).amsgrad(r.amsgrad);
    return options;
  };
  if (!r.bias_correction) return nullptr;
  return r.decoupled_decay ? make_optimizer<optim::AdamW>(p, filled(optim::AdamWOptions(r.lr)))
                           : make_optimizer<optim::Adam>(p, filled(optim::AdamOptions(r.lr)));
}

Optimizer stock(const kernels::Sgd& r, const at::Tensor& p) {
  optim::SGDOptions options(r.lr);
  options.momentum(r.momentum).dampening(r.dampening).weight_decay(r.weight_decay);
  return make_optimizer<optim::SGD>(p, options.nesterov(r.nesterov));
}

Optimizer stock(const kernels::Lion& /*rule*/, const at::Tensor& /*parameter*/) { return nullptr; }

Optimizer stock(const kernels::Adagrad& r, const at::Tensor& p) {
  optim::AdagradOptions options(r.lr);
  options.lr_decay(r.lr_decay).weight_decay(r.weight_decay).eps(r.eps);
  return make_optimizer<optim::Adagrad>(
      p, options.initial_accumulator_value(r.initial_accumulator_value));
}

Optimizer stock(const kernels::RmsProp& r, const at::Tensor& p) {
  optim::RMSpropOptions options(r.lr);
  options.alpha(r.alpha).eps(r.eps).weight_decay(r.weight_decay).momentum(r.momentum);
  return make_optimizer<optim::RMSprop>(p, options.centered(r.centered));
}

TensorUpdate first_update(const kernels::Rule& rule, const at::Tensor& start) {
  TensorUpdate job{.rule = rule, .gradient = at::ones_like(start), .master = start.clone()};
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (kernels::state_spec(rule).uses(slot)) job.state[slot] = at::zeros_like(start);
  }
  return job;
}

double gap(const at::Tensor& a, const at::Tensor& b) { return (a - b).abs().max().item<double>(); }

/// Points each tensor of a job at a copy on the GPU, and copies them back when it ends.
class OnGpu {
 public:
  ~OnGpu() {
    for (const auto& [host, gpu] : copies_) host.variable_data().copy_(gpu);
  }
  void move(at::Tensor& tensor) {
    if (!tensor.defined()) return;
    const auto copy =
        std::ranges::find_if(copies_, [&](auto& c) { return c.first.is_same(tensor); });
    tensor = copy != copies_.end() ? copy->second
                                   : copies_.emplace_back(tensor, tensor.detach().cuda()).second;
  }
  void move(TensorUpdate& job) {
    for (at::Tensor* tensor : {&job.gradient, &job.master, &job.weights}) move(*tensor);
    for (at::Tensor& slot : job.state) move(slot);
  }
  void move(TensorSum& job) {
    move(job.out);
    for (TensorTerm& term : job.terms) move(term.values);
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

/// Runs each test through the entry, on the CPU and on a GPU, and through ATen.
class Paths : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "Gpu" && !torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
    torch::manual_seed(5);
  }

  static void run(const TensorUpdate& job) { run_all(std::vector{job}); }
  static void run(const TensorSum& job) { run_all(std::vector{job}); }

  static void run_all(std::vector<TensorUpdate> jobs) {
    const auto moved = place(jobs);
    GetParam() == "Aten" ? aten::update(jobs) : update(jobs, 2);
  }
  static void run_all(std::vector<TensorSum> jobs) {
    const auto moved = place(jobs);
    GetParam() == "Aten" ? aten::weighted_sum(jobs) : weighted_sum(jobs, 2);
  }
  static at::Tensor squares(std::vector<at::Tensor> values) {
    const auto moved = place(values);
    const at::Tensor sums =
        GetParam() == "Aten" ? aten::sum_squares(values) : sum_squares(values, 2);
    EXPECT_EQ(sums.device(), values[0].device());
    return sums.cpu();
  }

  static at::Tensor checksums(std::vector<at::Tensor> values) {
    const auto moved = place(values);
    return (GetParam() == "Aten" ? aten::checksum(values) : checksum(values, 2)).cpu();
  }

 private:
  static std::unique_ptr<OnGpu> place(auto& jobs) {
    if (GetParam() != "Gpu") return nullptr;
    auto gpu = std::make_unique<OnGpu>();
    for (auto& job : jobs) gpu->move(job);
    return gpu;
  }
};

INSTANTIATE_TEST_SUITE_P(, Paths, testing::Values("Simd", "Aten", "Gpu"),
                         [](const auto& path) { return path.param; });

TEST_P(Paths, ChecksumsAreThoseOfOneThreadOfTheCpu) {
  std::vector<at::Tensor> values{at::empty({0}), at::randn({(1 << 22) + 3})};
  for (const at::ScalarType dtype : kScalarTypes) values.push_back(at::randn({7, 29}).to(dtype));
  const at::Tensor sums = checksums(values);
  EXPECT_TRUE(sums.equal(checksum(values, 1)));
  EXPECT_EQ(sums.count_nonzero().item<int>(), 4);
}

TEST_P(Paths, UpdateFollowsLibTorchsOptimizers) {
  int compared = 0;
  for (const kernels::Rule& rule : kernels::reference::all_rules()) {
    at::Tensor parameter = at::randn({7, 29});
    const Optimizer optimizer =
        std::visit([&](const auto& r) { return stock(r, parameter); }, rule);
    if (!optimizer) continue;
    TensorUpdate job = first_update(rule, parameter);
    job.gradient_weight = 0.5;
    job.gradient_scale = 0.5;
    for (; job.step <= 10; ++job.step) {
      job.gradient = at::randn({7, 29}).to(kScalarTypes[job.step % 3]);
      parameter.mutable_grad() = job.gradient.to(at::kFloat) / 4;
      optimizer->step();
      run(job);
    }
    EXPECT_LT(gap(job.master, parameter), 2e-6) << "optimizer " << compared;
    ++compared;
  }
  EXPECT_EQ(compared, 32);
}

TEST(Compute, AtenAgreesWithTheKernelsOnEveryRuleWithEditedWeights) {
  torch::manual_seed(5);
  for (const kernels::Rule& rule : kernels::reference::all_rules()) {
    for (const at::ScalarType dtype : kScalarTypes) {
      const at::Tensor start = at::randn({101});
      std::array jobs{first_update(rule, start), first_update(rule, start)};
      for (int64_t step = 1; step <= 3; ++step) {
        const at::Tensor gradient = at::randn({101});
        for (TensorUpdate& job : jobs) {
          if (step == 1) job.weights = start.to(dtype).clone();
          job.weights.narrow(0, 10 * step, 20).fill_(0.5);
          job.step = step;
          job.gradient = gradient;
          job.adopt_edits = true;
        }
        update({&jobs[0], 1}, 1);
        aten::update({&jobs[1], 1});
      }
      EXPECT_LT(gap(jobs[0].master, jobs[1].master), 1e-6);
      for (const TensorUpdate& job : jobs) EXPECT_TRUE(job.weights.equal(job.master.to(dtype)));
    }
  }
}

TEST_P(Paths, UpdateChangesAParameterWithoutAutogradNoticing) {
  TensorUpdate job = first_update(kernels::Sgd{.lr = 0.5}, at::ones({3}));
  job.master.requires_grad_();
  const auto version = job.master._version();
  run(job);
  EXPECT_TRUE(job.master.equal(at::full({3}, 0.5)));
  EXPECT_TRUE(job.master.is_leaf());
  EXPECT_EQ(job.master._version(), version);
}

TEST_P(Paths, WeightedSumRoundsOnceAndMayReadItsOutput) {
  for (const at::ScalarType dtype : kScalarTypes) {
    const at::Tensor out = at::randn({4, 25}).to(dtype);
    const at::Tensor other = at::randn({100}).to(at::kBFloat16);
    const at::Tensor expected = other.to(at::kFloat).view({4, 25}) * 0.3F + out.to(at::kFloat);
    run({.out = out, .terms = {{other, 0.3F}, {out}}});
    EXPECT_TRUE(out.equal(expected.to(dtype)));
    run(TensorSum{.out = out});
    EXPECT_EQ(out.count_nonzero().item<int64_t>(), 0);
  }
}

TEST_P(Paths, SumSquaresGivesOneDoublePerTensor) {
  const at::Tensor sums = squares({at::full({2, 2}, 0x1p100, at::kFloat), at::empty({0}),
                                   at::full({}, 300, at::kHalf), at::ones({999}, at::kBFloat16)});
  EXPECT_TRUE(sums.equal(at::tensor({0x1p202, 0.0, 90000.0, 999.0}, at::kDouble))) << sums;
}

TEST_P(Paths, TakesATableTooLongForALaunchsArguments) {
  constexpr int64_t kJobs = 500;
  std::vector<TensorUpdate> updates;
  std::vector<TensorSum> sums;
  std::vector<at::Tensor> outs;
  for (int64_t i = 0; i < kJobs; ++i) {
    updates.push_back(first_update(kernels::Sgd{.lr = 1}, at::full({9}, i + 1, at::kFloat)));
    sums.push_back({outs.emplace_back(at::empty({9})), {{updates.back().master, 2}}});
  }
  run_all(updates);
  run_all(sums);
  EXPECT_TRUE(squares(outs).equal(36 * at::arange(kJobs, at::kDouble).square()));
}

TEST(Compute, FollowsTheOrderOfTheCurrentStreamOnAGpu) {
  if (!torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
  const at::Device gpu(at::kCUDA, 0);
  const c10::StreamGuard side(c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(gpu));
  TensorUpdate job = first_update(kernels::Sgd{.lr = 1}, at::zeros({1 << 26}, gpu));
  for (int round = 0; round < 2; ++round) {  // The first loads the kernels, which may wait.
    job.master.zero_();
    for (int i = 0; i < 100; ++i) job.master.add_(1);
    update({&job, 1}, 1);
    weighted_sum(std::array{TensorSum{job.master, {{job.master, 2}}}}, 1);
    EXPECT_EQ(sum_squares({&job.master, 1}, 1).item<double>(), 198.0 * 198 * (1 << 26));
  }
}

TEST(Compute, AnotherDeviceTakesTheAtenPathAndIsNeverReadBack) {
  // A meta tensor has no values: a kernel would crash on it, and a read would throw.
  const at::Tensor values = at::empty({5}, at::kMeta);
  const at::Tensor none = at::empty({0}, at::kMeta);
  for (const kernels::Rule& rule : kernels::reference::all_rules()) {
    std::array jobs{first_update(rule, values), first_update(rule, none)};
    jobs[0].weights = values.to(at::kHalf);
    EXPECT_NO_THROW(update(jobs, 1));
  }
  EXPECT_NO_THROW(weighted_sum(std::array{TensorSum{values, {{values, 2}}}, TensorSum{none}}, 1));
  const at::Tensor sums = sum_squares(std::array{values, none}, 1);
  EXPECT_TRUE(sums.is_meta());
  EXPECT_EQ(sums.numel(), 2);
}

TEST(Compute, EmptyTablesAndTensorsAreAccepted) {
  const at::Tensor none = at::empty({0});
  EXPECT_NO_THROW(update({}, 2));
  EXPECT_NO_THROW(update(std::array{first_update(kernels::Adam{}, none)}, 2));
  EXPECT_NO_THROW(weighted_sum({}, 2));
  EXPECT_NO_THROW(weighted_sum(std::array{TensorSum{none, {{none}}}}, 2));
  EXPECT_EQ(sum_squares({}, 2).numel(), 0);
}

TEST(Compute, RefusesAnUnfitTensorBeforeChangingAnything) {
  const auto expect_refusal = [](const at::Tensor& second_moment, const char* message) {
    std::array jobs{first_update(kernels::Adam{}, at::ones({4})),
                    first_update(kernels::Adam{}, at::ones({4}))};
    jobs[1].state[1] = second_moment;
    EXPECT_THAT([&] { update(jobs, 1); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
    EXPECT_TRUE(jobs[0].master.equal(at::ones({4})));
  };
  expect_refusal({}, "update: exp_avg_sq is undefined");
  expect_refusal(at::zeros({3}), "has 3 elements; it must have 4");
  expect_refusal(at::zeros({2, 2}).t(), "must be dense and contiguous");
  expect_refusal(at::zeros({4}, at::kDouble), "is Double");
  expect_refusal(at::zeros({4}, at::kHalf), "is Half; it must be Float");
  expect_refusal(at::zeros({4}, at::kMeta), "is on meta");
}

}  // namespace
}  // namespace tessera::offload
