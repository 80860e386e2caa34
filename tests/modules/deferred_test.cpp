#include "tessera/deferred.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cmath>
#include <functional>
#include <memory>
#include <vector>

#include "engine/deferred/recipes.h"
#include "tests/modules/counted_memory.h"

namespace tessera::deferred {
namespace {

namespace nn = torch::nn;
using at::Tensor;

constexpr int64_t kSide = 320;  // A square of this side is too large to stay real.
constexpr int64_t kSquareBytes = kSide * kSide * 4;

Tensor values_of(const Tensor& tensor) { return is_deferred(tensor) ? replay(tensor) : tensor; }

Tensor ramp() { return torch::arange(kSide * kSide, at::kFloat).view({kSide, kSide}).sin(); }

// The one parameter of a model whose constructor is `make`.
Tensor deferred_weight(const std::function<Tensor()>& make) {
  return build_deferred([&] {
           auto model = std::make_shared<nn::Module>();
           model->register_parameter("weight", make());
           return model;
         })
      ->parameters()[0];
}

nn::ModuleList stock_modules() {
  nn::ModuleList list(nn::Linear(kSide, 2 * kSide),
                      nn::Embedding(nn::EmbeddingOptions(500, kSide).padding_idx(7)),
                      nn::Conv2d(96, 96, 3), nn::BatchNorm1d(70'000), nn::LSTM(kSide, kSide),
                      nn::MultiheadAttention(kSide, 4));
  list->push_back(nn::TransformerEncoder(
      nn::TransformerEncoderOptions(nn::TransformerEncoderLayerOptions(kSide, 4), 2)));
  return list;
}

TEST(BuildDeferred, GivesStockModulesTheirUsualLayoutAndDistribution) {
  torch::manual_seed(1);
  const auto plain = stock_modules();
  const auto model = build_deferred(stock_modules);
  const auto weights = model->named_parameters();
  for (const auto& expected : plain->named_parameters()) {
    SCOPED_TRACE(expected.key());
    const Tensor& weight = weights[expected.key()];
    EXPECT_TRUE(weight.is_cpu() && weight.requires_grad() && weight.is_leaf());
    EXPECT_EQ(weight.sizes(), expected->sizes());
    EXPECT_EQ(weight.strides(), expected->strides());
    EXPECT_EQ(is_deferred(weight), weight.numel() > 65'536);
    // Five standard errors of the difference, and so none for a constant.
    const double error = 5 * expected->std().item<double>() * std::sqrt(2.0 / weight.numel());
    const Tensor values = values_of(weight);
    EXPECT_NEAR(values.mean().item<double>(), expected->mean().item<double>(), error);
    EXPECT_NEAR(values.std().item<double>(), expected->std().item<double>(), error);
  }
  for (const auto& expected : plain->named_buffers()) {
    EXPECT_TRUE(torch::equal(model->named_buffers()[expected.key()], expected.value()));
  }
  EXPECT_EQ(replay(weights["1.weight"])[7].count_nonzero().item<int64_t>(), 0);
  EXPECT_TRUE(torch::equal(replay(weights["6.layers.0.linear1.weight"]),
                           replay(weights["6.layers.1.linear1.weight"])));
  EXPECT_FALSE(torch::equal(replay(weights["4.weight_ih_l0"]), replay(weights["4.weight_hh_l0"])));
}

TEST(BuildDeferred, ValuesDependOnTheSeedAloneAndReplayLeavesTheGeneratorAlone) {
  const auto build = [](uint64_t seed) {
    torch::manual_seed(seed);
    return build_deferred(stock_modules)->parameters();
  };
  const std::vector<Tensor> first = build(5);
  const std::vector<Tensor> second = build(5);
  EXPECT_FALSE(torch::equal(replay(build(6)[0]), replay(first[0])));

  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  std::vector<Tensor> in_order;
  in_order.reserve(first.size());
  for (const Tensor& weight : first) in_order.push_back(values_of(weight));
  for (size_t i = first.size(); i-- > 0;) {
    EXPECT_TRUE(torch::equal(values_of(second[i]), in_order[i])) << i;
  }
  EXPECT_TRUE(torch::equal(state, at::detail::getDefaultCPUGenerator().get_state()));
}

TEST(BuildDeferred, ReplaysWhatIsNotRandomExactly) {
  const std::vector<std::function<Tensor()>> constructors{
      [] { return (ramp() * 0.5 + torch::arange(kSide)).t().contiguous().to(at::kBFloat16); },
      [] { return ramp().chunk(5, 1)[1].detach(); },
      [] {
        return torch::cat({ramp(), torch::eye(kSide)}).reshape({-1}).type_as(ramp());
      },
      [] {
        return nn::init::eye_(torch::empty({kSide, kSide}));
      },
      [] {
        return nn::init::dirac_(torch::empty({96, 96, 3, 3}));
      },
      [] { return torch::zeros_like(ramp()).copy_(ramp().t()); },
      [] { return std::get<0>(ramp().sort(1)); },
      [] {
        const Tensor weight = ramp();
        const Tensor before = weight.clone();
        weight.data().narrow(1, 3, 9).fill_(2);
        weight[0].copy_(weight[1]);
        weight.diagonal().add_(before.diagonal());
        return weight.t_() - before;
      },
      [] {
        const Tensor row = torch::ones({kSide});
        Tensor weight = ramp() * row;
        row.zero_();
        return weight;
      },
      [] {
        Tensor weight = ramp();
        weight.index_put_({weight > 0.9}, 0);
        return weight.masked_select(weight > -0.95) / weight.std().item<double>();
      },
      [] {
        Tensor weight = torch::empty({1});
        weight.set_data(ramp().view({10, 10, 32, 32}).to(at::MemoryFormat::ChannelsLast));
        return weight;
      }};
  for (size_t i = 0; i < constructors.size(); ++i) {
    SCOPED_TRACE(i);
    const Tensor expected = constructors[i]();
    const Tensor weight = deferred_weight(constructors[i]);
    EXPECT_EQ(weight.strides(), expected.strides());
    EXPECT_EQ(weight.scalar_type(), expected.scalar_type());
    EXPECT_TRUE(torch::equal(replay(weight), expected));
  }
}

TEST(BuildDeferred, GivesMemoryToWhatNoRecipeSuits) {
  const std::vector<std::function<Tensor()>> constructors{
      [] { return ramp().resize_({2 * kSide * kSide}).fill_(1); },
      [] { return torch::zeros({kSide}).copy_(ramp()[2]); },
      [] { return torch::empty({0}).set_(ramp()); },
      [] { return ramp().set_(torch::ones({3})); },
      [] { return torch::tensor(std::vector<float>(kSide * kSide, 3)); },
      [] {
        Tensor table = torch::zeros({4, 4});
        table.accessor<float, 2>()[1][2] =
            torch::tensor({{1.0, 2.0}, {3.0, 4.0}})[1][0].item<float>();
        return table;
      },
      [] {
        Tensor table = ramp().view({-1});
        for (int64_t i = 1; i < 2000; ++i) table[i] = table[i - 1].item<float>() + 1;
        return table;
      }};
  for (size_t i = 0; i < constructors.size(); ++i) {
    EXPECT_TRUE(torch::equal(deferred_weight(constructors[i]), constructors[i]())) << i;
  }
}

TEST(BuildDeferred, ReplaysRandomInitialisersThatReadTheirOwnValues) {
  const Tensor q = replay(deferred_weight([] {
    return nn::init::orthogonal_(torch::empty({kSide, 2 * kSide}));
  }));
  EXPECT_TRUE(torch::allclose(q.mm(q.t()), torch::eye(kSide), 0, 1e-5));

  double mean_while_building = 0;
  const Tensor truncated = deferred_weight([&] {
    Tensor weight = torch::randn({kSide, kSide});
    while ((weight.abs() > 2).any().item<bool>()) {
      weight = torch::where(weight.abs() > 2, torch::randn_like(weight), weight);
    }
    mean_while_building = weight.mean().item<double>();
    return weight;
  });
  EXPECT_LE(replay(truncated).abs().max().item<double>(), 2);
  EXPECT_NEAR(replay(truncated).std().item<double>(), 0.8796, 0.01);
  EXPECT_EQ(replay(truncated).mean().item<double>(), mean_while_building);
}

TEST(BuildDeferred, DrawsFromAGeneratorThatTheConstructorGives) {
  const auto build = [](uint64_t seed) {
    return replay(deferred_weight([&] {
      return torch::randn({kSide, kSide}, at::detail::createCPUGenerator(seed));
    }));
  };
  EXPECT_TRUE(torch::equal(build(1), build(1)));
  EXPECT_FALSE(torch::equal(build(1), build(2)));
}

TEST(BuildDeferred, LeavesOnlyParametersWithoutValues) {
  Tensor member;
  Tensor alias;
  const auto model = build_deferred([&] {
    nn::Sequential layers(build_deferred([] { return nn::Embedding(kSide, kSide); }),
                          nn::Linear(kSide, kSide), nn::Linear(kSide, kSide));
    layers->register_buffer("table", ramp());
    layers->to(at::kDouble);
    layers->at<nn::LinearImpl>(1).weight.set_data(layers->at<nn::EmbeddingImpl>(0).weight);
    member = layers->at<nn::EmbeddingImpl>(0).weight.detach() * 2;
    alias = layers->at<nn::LinearImpl>(2).weight.detach();
    return layers;
  });
  const auto weights = model->named_parameters();
  EXPECT_TRUE(torch::equal(model->buffers()[0], ramp().to(at::kDouble)));
  EXPECT_TRUE(torch::equal(member, replay(weights["0.weight"]) * 2));
  EXPECT_TRUE(torch::equal(member, replay(weights["1.weight"]) * 2));
  EXPECT_EQ(alias.data_ptr(), weights["2.weight"].data_ptr());
  EXPECT_THAT([&] { weights["0.weight"].sum(); },
              ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("Engine::initialize")));
}

TEST(BuildDeferred, Builds20GigabytesWithoutAllocatingAWeight) {
  const testing::CountedMemory memory;
  const auto model = build_deferred([] {
    nn::Sequential layers;
    for (int i = 0; i < 80; ++i) {
      const nn::Linear layer(8192, 8192);
      nn::init::normal_(layer->weight, 0, 0.02);
      layers->push_back(layer);
    }
    layers->to(at::kBFloat16);
    return layers;
  });
  EXPECT_TRUE(is_deferred(model->parameters().front()));
  EXPECT_LT(memory.peak(), 2 * 80 * 8192 * 4);  // The biases, in two dtypes.
}

TEST(BuildDeferred, ReplaysALongHistoryInTheMemoryOfAFewTensors) {
  const Tensor weight = deferred_weight([] {
    Tensor sum = torch::zeros({kSide, kSide});
    for (int i = 0; i < 100; ++i) sum = torch::ones({kSide, kSide}) + sum;
    return sum;
  });
  const testing::CountedMemory memory;
  const Tensor values = replay(weight);
  EXPECT_LE(memory.peak(), 3 * kSquareBytes);
  EXPECT_TRUE(values.eq(100).all().item<bool>());
}

TEST(BuildDeferred, SkipsWorkThatIsOverwritten) {
  const Tensor weight = deferred_weight([] {
    const Tensor wide = torch::randn({kSide, 50 * kSide});
    return wide.mm(wide.t()).normal_();
  });
  const testing::CountedMemory memory;
  EXPECT_NEAR(replay(weight).std().item<double>(), 1, 0.02);
  EXPECT_LT(memory.peak(), 2 * kSquareBytes);
}

TEST(BuildDeferred, FreesARecipeWithItsStorage) {
  const Tensor loaded = ramp();
  const testing::CountedMemory memory;
  const Tensor weight = deferred_weight([&] { return torch::empty({kSide, kSide}).copy_(loaded); });
  EXPECT_EQ(memory.live(), kSquareBytes);  // The recipe's copy of its source.
  weight.set_data(loaded);
  EXPECT_FALSE(is_deferred(weight));
  EXPECT_EQ(memory.live(), 0);
}

TEST(BuildDeferred, LeavesAllCleanWhenTheConstructorThrows) {
  Tensor cached;
  const auto mistaken = [&] {
    cached = ramp();
    return ramp().mm(torch::ones({3, 3}));
  };
  EXPECT_THAT([&] { deferred_weight(mistaken); },
              ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("cannot be multiplied")));
  EXPECT_TRUE(torch::equal(cached, ramp()));
  EXPECT_TRUE(is_deferred(deferred_weight(ramp)));
}

}  // namespace
}  // namespace tessera::deferred
