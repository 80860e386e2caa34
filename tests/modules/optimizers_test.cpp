#include <gtest/gtest.h>
#include <torch/torch.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <sstream>
#include <vector>

#include "engine/optim/lamb.h"
#include "engine/optim/muon.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using at::Tensor;
using Group = torch::optim::OptimizerParamGroup;

// One parameter in double precision, for the plain statements of the formulas.
struct Reference {
  Tensor p;
  Tensor m = torch::zeros_like(p);
  Tensor v = torch::zeros_like(p);
  int t = 0;
};
using Formula = std::function<void(Reference&, const Tensor& g)>;

// Each weight misses one update, which must not count as one of its steps.
void expect_follows(torch::optim::Optimizer& optimizer, const std::vector<Tensor>& weights,
                    const Formula& formula) {
  std::vector<Reference> references;
  references.reserve(weights.size());
  for (const Tensor& weight : weights) references.push_back({weight.detach().to(at::kDouble)});
  for (size_t update = 0; update < 8; ++update) {
    optimizer.zero_grad();
    for (size_t i = 0; i < weights.size(); ++i) {
      if (i == update) continue;
      weights[i].mutable_grad() = torch::randn_like(weights[i]);
      ++references[i].t;
      formula(references[i], weights[i].grad().to(at::kDouble));
    }
    optimizer.step();
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    EXPECT_TRUE(torch::allclose(weights[i].to(at::kDouble), references[i].p, 1e-5, 2e-6)) << i;
  }
}

void average(Reference& r, const Tensor& g, const kernels::Adam& adam) {
  r.m = adam.beta1 * r.m + (1 - adam.beta1) * g;
  r.v = adam.beta2 * r.v + (1 - adam.beta2) * g * g;
}

TEST(Lamb, FollowsItsFormulaWithATrustRatioPerTensor) {
  for (const bool variant : {false, true}) {
    const config::LambSettings s{
        .adam = {.lr = 0.02, .eps = 1e-3, .weight_decay = 0.05, .bias_correction = !variant},
        .eps_inside_sqrt = variant,
        .max_coeff = 2,
        .min_coeff = 0.1};
    torch::manual_seed(1);
    // Ratios between, above and below the limits, and one of a zero norm.
    const std::vector<Tensor> weights{torch::randn({5, 7}), torch::randn({9}) * 100,
                                      torch::randn({9}) * 1e-3, torch::zeros({3})};
    Lamb lamb({Group(weights)}, s);
    expect_follows(lamb, weights, [&](Reference& r, const Tensor& g) {
      average(r, g, s.adam);
      const Tensor u = r.m / (variant ? (r.v + 1e-3).sqrt() : r.v.sqrt() + 1e-3) + 0.05 * r.p;
      const double ratio = (r.p.norm() / u.norm()).item<double>();
      const double bias = std::sqrt(1 - std::pow(0.999, r.t)) / (1 - std::pow(0.9, r.t));
      r.p = r.p - 0.02 * (variant ? 1 : bias) * (ratio == 0 ? 1 : std::clamp(ratio, 0.1, 2.0)) * u;
    });
  }
}

const config::MuonSettings kMuon{
    .lr = 0.03, .momentum = 0.8, .adam = {.lr = 0.01, .beta2 = 0.95, .weight_decay = 0.1}};

std::unique_ptr<Muon> muon_over(const std::vector<Tensor>& matrices, const Tensor& other,
                                const config::MuonSettings& settings = kMuon) {
  auto muon = std::make_unique<Muon>(std::vector{Group(matrices), Group({other})}, settings);
  muon->param_groups()[1].set_options(
      std::make_unique<MuonOptions>(MuonOptions::for_others(settings)));
  return muon;
}

TEST(Muon, FollowsDeepSpeedsFormulaForMatricesFiltersAndBatchesAndAdamForTheRest) {
  for (const bool decoupled : {true, false}) {
    torch::manual_seed(2);
    const std::vector<Tensor> matrices{
        torch::randn({4, 9}),
        torch::randn({12, 5}),
        torch::randn({6, 2, 3, 3}).contiguous(at::MemoryFormat::ChannelsLast),
        torch::randn({64, 4, 1, 1}),
        torch::randn({16, 8, 3}),
        torch::randn({2, 3, 2, 3, 4})};
    std::vector<Tensor> weights = matrices;
    weights.push_back(torch::randn({7}));
    config::MuonSettings settings = kMuon;
    settings.adam.decoupled_decay = decoupled;
    const auto muon = muon_over(matrices, weights.back(), settings);
    expect_follows(*muon, weights, [&](Reference& r, const Tensor& g) {
      if (g.dim() == 1) {
        average(r, decoupled ? g : g + 0.1 * r.p, kMuon.adam);
        const Tensor deviation = (r.v / (1 - std::pow(0.95, r.t))).sqrt() + 1e-8;
        r.p =
            r.p - 0.01 * (r.m / (1 - std::pow(0.9, r.t)) / deviation + (decoupled ? 0.1 : 0) * r.p);
        return;
      }
      r.m = 0.8 * r.m + 0.2 * g;
      Tensor u = 0.2 * g + 0.8 * r.m;
      if (g.dim() == 4) u = u.reshape({g.size(0), -1});
      // The iteration is a polynomial of each singular value.
      auto [left, s, right] = torch::svd(u / (u.square().sum({-2, -1}, true).sqrt() + 1e-7));
      for (int i = 0; i < 5; ++i) s = 3.4445 * s - 4.7750 * s.pow(3) + 2.0315 * s.pow(5);
      const Tensor update = (left * s.unsqueeze(-2)).matmul(right.mT()).view(g.sizes());
      const double scale = std::sqrt(std::max(1.0, 1.0 * g.size(-2) / g.size(-1)));
      r.p = r.p * (1 - 0.03 * 0.1) - 0.03 * scale * update;
    });
  }
}

TEST(Muon, RefusesToOrthogonalizeAVector) {
  const Tensor bias = torch::ones({3});
  bias.mutable_grad() = torch::ones({3});
  EXPECT_THROW(Muon({Group({bias})}, kMuon).step(), UsageError);
}

TEST(LambAndMuon, ResumeExactlyWithTheirStateAndOptions) {
  using Pointer = std::unique_ptr<torch::optim::Optimizer>;
  const std::vector<std::function<Pointer(const Tensor&, const Tensor&)>> makers{
      [](const Tensor& matrix, const Tensor& bias) {
        return std::make_unique<Lamb>(std::vector{Group({matrix, bias})}, config::LambSettings{});
      },
      [](const Tensor& matrix, const Tensor& bias) { return muon_over({matrix}, bias); }};
  const auto train = [](torch::optim::Optimizer& optimizer, uint64_t seed) {
    torch::manual_seed(seed);
    for (const Group& group : optimizer.param_groups()) {
      for (const Tensor& weight : group.params()) weight.mutable_grad() = torch::randn_like(weight);
    }
    optimizer.step();
  };
  for (const auto& make : makers) {
    const Tensor matrix = torch::randn({4, 6});
    const Tensor bias = torch::randn({4});
    const Pointer original = make(matrix, bias);
    auto& options = original->param_groups()[0].options();
    options.set_lr(0.25);
    dynamic_cast<HasWeightDecay&>(options).set_weight_decay(0.5);
    train(*original, 1);
    std::stringstream file;
    torch::save(*original, file);

    const Tensor matrix_copy = matrix.clone();
    const Tensor bias_copy = bias.clone();
    const Pointer resumed = make(matrix_copy, bias_copy);
    torch::load(*resumed, file);
    const auto loaded = resumed->param_groups()[0].options().clone();
    EXPECT_EQ(loaded->get_lr(), 0.25);
    EXPECT_EQ(dynamic_cast<HasWeightDecay&>(*loaded).get_weight_decay(), 0.5);
    train(*original, 2);
    train(*resumed, 2);
    EXPECT_TRUE(torch::equal(matrix, matrix_copy) && torch::equal(bias, bias_copy));
  }
}

}  // namespace
}  // namespace tessera
