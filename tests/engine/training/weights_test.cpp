#include <sstream>

#include "tests/engine/every_mode.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

// F16
TEST(Edits, WinOverTheMastersByEveryRoute) {
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    train(engine, *model, 2);
    engine.optimizer()->param_groups()[0].options().set_lr(0);
    const at::Tensor& weight = model->layers[1]->weight;
    const std::vector<std::function<void(double)>> routes = {
        [&](double value) {
          engine.set_parameter("1.weight", at::full({13, 5}, value));
        },
        [&](double value) {
          weight.set_data(at::full({13, 5}, value));
        },
        [&](double value) { engine.with_gathered({"1"}, [&] { weight.data().fill_(value); }); },
        [&](double value) { engine.forward([&] { weight.data().fill_(value); }); },
        [&](double value) {
          mode.stage < 3 ? void(weight.data().fill_(value))
                         : weight.set_data(at::full({13, 5}, value));
        }};
    double value = 5;
    for (const auto& edit : routes) {
      edit(value);
      train(engine, *model, 1);
      EXPECT_TRUE(near(engine.get_parameter("1.weight"), at::full({13, 5}, value), 0));
      EXPECT_TRUE(
          near(engine.forward([&] { return weight.clone(); }), at::full({13, 5}, value), 0));
      value += 1;
    }
  };
  for_every_mode(body, 1, at::kBFloat16);
  for_each_stage_and_offload(body);
}

// F16
TEST(Edits, IncludeTorchLoadAfterInitialize) {
  for_each({}, [](const Mode& mode) {
    std::stringstream archive;
    torch::save(seeded<Mlp>(7), archive);
    auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    const auto load = [&] { torch::load(model, archive); };
    mode.stage < 3 ? load() : engine.with_gathered({"*"}, load);
    Reference reference(seeded<Mlp>(7));
    expect_parity(engine, *model, reference, 3);
  });
}

// F16
TEST(Edits, IncludeWeightsLoadedOverMastersThatHaveTrained) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto fives = seeded<Mlp>(0);
  for (const at::Tensor& each : fives->parameters()) each.data().fill_(5);
  Mode().engine(fives).save_16bit_model(folder.path(), at::kBFloat16);
  const auto body = [&](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    train(engine, *model, 1);
    engine.optimizer()->param_groups()[0].options().set_lr(0);
    engine.load_weights(folder.path());
    train(engine, *model, 1);
    EXPECT_TRUE(same_weights(engine.state_dict(), *fives, 0));
  };
  for_every_mode(body, 1, at::kBFloat16);
}

TEST(Edits, CanSwapWeightsOutAndBack) {
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    train(engine, *model, 2);
    const StateDict trained = engine.state_dict();
    const at::Tensor& weight = model->layers[1]->weight;
    at::Tensor backup;
    engine.with_gathered({"1"}, [&] {
      backup = weight.data();
      weight.set_data(at::ones_like(weight));
      const c10::InferenceMode inference;
      EXPECT_EQ(engine.forward([&] { return weight.sum(); }).item<int>(), weight.numel());
    });
    weight.set_data(backup);
    EXPECT_TRUE(identical(engine.state_dict(), trained));
    train(engine, *model, 1);
    EXPECT_FALSE(engine.get_parameter("1.weight").equal(trained["1.weight"]));
  };
  for_every_mode(body, 1, at::kBFloat16);
  for_each({}, body);
}

TEST(Edits, ThatPutBackAViewOfAShardedWeightAreRefused) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 3}.engine(model);
  const at::Tensor& weight = model->layers[1]->weight;
  const at::Tensor backup = weight.data();
  weight.set_data(at::ones(weight.sizes()));
  train(engine, *model, 1);
  weight.set_data(backup);
  EXPECT_THAT(refusal([&] { engine.state_dict(); }), HasSubstr("a view of a sharded weight"));
  train(engine, *model, 1);
}

TEST(Edits, BetweenForwardAndBackwardLeaveItsGraphUsable) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    const at::Tensor& weight = model->layers[1]->weight;
    const at::Tensor own = engine.get_parameter("1.weight");
    const at::Tensor loss = engine.forward([&] { return model->loss({}); });
    weight.set_data(at::ones(weight.sizes()));
    engine.forward([&] { return model->loss({}); });
    weight.set_data(own);
    engine.backward(loss);
    const auto plain = seeded<Mlp>(0);
    plain->loss({}).backward();
    EXPECT_TRUE(near(engine.get_gradient("0.weight"), plain->layers[0]->weight.grad()));
  });
}

TEST(Edits, IncludeTransposingAndExchangingWeights) {
  const auto edit = [](Mlp& net) {
    const at::Tensor first = net.layers[0]->weight.data();
    net.layers[0]->weight.set_data(net.layers[1]->weight.data());
    net.layers[1]->weight.set_data(first);
    net.layers[2]->weight.set_data(net.layers[2]->weight.data().t());
  };
  for_each({}, [&](const Mode& mode) {
    const std::vector<int64_t> widths{6, 6, 6, 6};
    const auto model = seeded<Mlp>(0, widths);
    Engine engine = mode.engine(model);
    engine.with_gathered({"*"}, [&] { edit(*model); });
    const auto plain = seeded<Mlp>(0, widths);
    edit(*plain);
    Reference reference(plain);
    expect_parity(engine, *model, reference, 3);
  });
}

TEST(Gradients, ThatAutogradLeavesUnallocatedOrUnnegatedAreRight) {
  for_each({}, [](const Mode& mode) {
    const auto model = std::make_shared<Probe>(std::vector<int64_t>{3, 1, 1});
    Engine engine = mode.engine(model);
    const auto loss = [](const std::vector<at::Tensor>& w) {
      return w[0].sgn().sum() + at::imag(at::complex(w[1], w[2]).conj() * 3).sum();
    };
    engine.backward(engine.forward(loss, model->weights));
    EXPECT_TRUE(near(engine.get_gradient("p0"), at::zeros({3}), 0));
    EXPECT_TRUE(near(engine.get_gradient("p2"), at::full({1}, -3.0)));
  });
}

TEST(Edits, ThatChangeNoValueKeepTheMasters) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 2, .dtype = at::kBFloat16}.engine(model);
  train(engine, *model, 2);
  const StateDict before = engine.state_dict();
  for (const at::Tensor& each : model->parameters()) each.set_data(each.data().clamp(-9, 9));
  EXPECT_TRUE(identical(engine.state_dict(), before));
}

TEST(ATargetNetwork, ReachesBf16WeightsAsAnEmaWhereAModuleStalls) {
  const auto model = std::make_shared<Probe>(std::vector<int64_t>{4});
  Engine engine = Mode{.stage = 2, .dtype = at::kBFloat16}.engine(model);
  Ema target(engine, /*decay=*/0.995);
  const at::Tensor copy = model->weights[0].detach().clone();
  engine.set_parameter("p0", at::full({4}, 1.25));
  for (int update = 0; update < 100; ++update) {
    target.update();
    copy.lerp_(model->weights[0].detach(), 0.005);
  }
  EXPECT_TRUE(near(target.state_dict()["p0"], at::full({4}, 1.25 - (0.25 * std::pow(0.995, 100)))));
  EXPECT_TRUE(near(copy, at::ones({4}), 0));
}

TEST(Edits, KeepTheirFullPrecisionInTheMaster) {
  for_each({.dtypes = {at::kBFloat16}}, [](const Mode& mode) {
    Engine engine = mode.engine(seeded<Mlp>(0));
    const at::Tensor value = Batch{.slot = rank()}.normal({13, 5});
    engine.set_parameter("1.weight", value);
    EXPECT_TRUE(near(engine.get_parameter("1.weight"), Batch{}.normal({13, 5}), 0));
    EXPECT_THAT(refusal([&] { engine.get_parameter("1.wieght"); }),
                HasSubstr("nearest names are 1.weight"));
    EXPECT_THAT(refusal<Error>([&] {
                  engine.set_parameter("1.weight", at::ones({5, 13}));
                }),
                HasSubstr("needs a value of shape [13, 5]"));
  });
}

TEST(Inspection, GivesWholeGradientsAndStateInTheMiddleOfAWindow) {
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Oddities>(0);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Oddities>(0), 2);
    EXPECT_TRUE(engine.get_optimizer_state("transposed").is_empty());
    run_batch(engine, *model);
    engine.step();
    EXPECT_TRUE(engine.get_gradient("transposed").defined());
    run_batch(engine, *model);
    reference.accumulate(0);
    for (const auto& item : reference.model->named_parameters()) {
      const at::Tensor gradient = engine.get_gradient(item.key());
      ASSERT_EQ(gradient.defined(), item.value().grad().defined()) << item.key();
      EXPECT_TRUE(!gradient.defined() || near(gradient, item.value().grad())) << item.key();
    }
    engine.step();
    reference.train(1);
    const at::Tensor plain = reference.model->named_parameters()["transposed"];
    const auto& state = static_cast<torch::optim::AdamWParamState&>(
        *reference.optimizer->state().at(plain.unsafeGetTensorImpl()));
    EXPECT_TRUE(near(engine.get_optimizer_state("transposed")["exp_avg"], state.exp_avg(), 1e-6));
    EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
    EXPECT_EQ(engine.state_dict({.rank0_only = true}).is_empty(), rank() != 0);
  };
  for_each_stage_and_offload(body, 2);
}

struct Normed : Net {
  Normed() {
    register_module("linear", linear);
    register_module("norm", norm);
    table = register_buffer("table", at::full({2}, 257.0 + rank()));
  }
  at::Tensor forward(const at::Tensor& x) { return norm(linear(x)); }
  at::Tensor loss(const Batch& batch) override {
    return (forward(batch.normal({6, 3})) - batch.normal({6, 5}, 1)).square().mean();
  }
  torch::nn::Linear linear{3, 5};
  torch::nn::BatchNorm1d norm{5};
  at::Tensor table;
};

// F17
TEST(Buffers, StayExactAndRunningStatisticsAreTheMeanOverRanks) {
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Normed>(0);
    Engine engine = mode.engine(model);
    EXPECT_TRUE(near(model->table, at::full({2}, 257.0), 0));
    EXPECT_EQ(model->linear->weight.scalar_type(), at::kBFloat16);
    EXPECT_EQ(model->norm->weight.scalar_type(), at::kFloat);
    train(engine, *model, 2);
    run_batch(engine, *model);
    const at::Tensor each = engine.world().all_gather(model->norm->running_mean);
    engine.step();
    EXPECT_TRUE(near(model->norm->running_mean, each.mean(0), 1e-7));

    const StateDict state = engine.state_dict();
    const auto saved = seeded<Normed>(1);
    saved->linear->to(at::kBFloat16);
    for (const auto& item : saved->named_parameters()) item.value().data().copy_(state[item.key()]);
    for (const auto& item : saved->named_buffers()) item.value().copy_(state[item.key()]);
    saved->eval();
    model->eval();
    const at::Tensor x = Batch{.dtype = at::kBFloat16}.normal({4, 3});
    const auto forward = [&](const at::Tensor& input) { return model->forward(input); };
    EXPECT_TRUE(near(engine.forward(forward, x), saved->forward(x), 0));
  };
  for_every_mode(body, 1, at::kBFloat16);
}

TEST(Buffers, OfAnyDtypeAreRankZerosAndComeBackFromACheckpoint) {
  const auto build = [](double value) {
    const auto model = seeded<Mlp>(0);
    for (const at::ScalarType dtype :
         {at::kBool, at::kChar, at::kByte, at::kShort, at::kUInt16, at::kUInt32, at::kUInt64,
          at::kDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kComplexFloat}) {
      model->register_buffer(c10::toString(dtype), at::full({3}, value).to(dtype));
    }
    return model;
  };
  const auto expect_threes = [&](const Mlp& model) {
    const auto expected = build(3)->named_buffers();
    for (const auto& item : model.named_buffers()) {
      ASSERT_EQ(item->scalar_type(), expected[item.key()].scalar_type());
      EXPECT_TRUE(item->view(at::kByte).equal(expected[item.key()].view(at::kByte))) << item.key();
    }
  };
  for_each({.stages = {0, 3}, .dtypes = {at::kBFloat16}}, [&](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto first = build(rank() == 0 ? 3 : 0);
    Engine engine = mode.engine(first);
    train(engine, *first, 1);
    expect_threes(*first);
    engine.save_checkpoint(folder.path());
    const auto second = build(0);
    mode.engine(second).load_checkpoint(folder.path());
    expect_threes(*second);
  });
}

TEST(FrozenParameters, CostOnlyTheirWeights) {
  for_each({.dtypes = {at::kBFloat16}}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0, std::vector<int64_t>{300, 300, 2});
    Engine engine =
        mode.engine(model, {"tessera.unit_size=1e6", "tessera.freeze=[{match: ['0']}]"});
    train(engine, *model, 2);
    const MemoryReport memory = engine.memory();
    EXPECT_GE(memory.of(MemoryKind::weights).bytes, 2 * 300 * 300 / world_size());
    for (const auto kind :
         {MemoryKind::gradients, MemoryKind::masters, MemoryKind::optimizer_state}) {
      EXPECT_GT(memory.of(kind).peak_bytes, 0);
      EXPECT_LE(memory.of(kind).peak_bytes, 8 * 700);
    }
  });
}

TEST(TheModel, KeepsItsViewsAndOutlivesTheEngine) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    const at::Tensor view = model->layers[1]->weight.detach()[2];
    Reference reference(seeded<Mlp>(0));
    {
      Engine engine = mode.engine(model);
      expect_parity(engine, *model, reference, 3);
      if (mode.stage == 3) engine.destroy();
    }
    EXPECT_TRUE(near(view, reference.model->named_parameters()["1.weight"][2]));
    model->loss({}).backward();
    EXPECT_TRUE(model->layers[0]->weight.grad().isfinite().all().item<bool>());
    Engine again = mode.engine(model);
    EXPECT_TRUE(same_weights(again.state_dict(), *reference.model));
  });
}

TEST(TheModel, IsRefusedByNameWhereItCannotTrain) {
  const auto refused = [](const std::function<void(Mlp&)>& spoil) {
    const auto model = seeded<Mlp>(0);
    spoil(*model);
    return refusal([&] { Mode().engine(model); });
  };
  EXPECT_THAT(refused([](Mlp& net) { net.layers[1]->to(at::kFloat8_e5m2); }),
              HasSubstr("\"1.weight\" is Float8_e5m2"));
  EXPECT_THAT(
      refused([](Mlp& net) { net.register_parameter("alias", net.layers[0]->bias.detach()); }),
      HasSubstr("two tensors over the same memory"));
  const auto model = seeded<Mlp>(0);
  const Engine first = Mode().engine(model);
  EXPECT_THAT(refusal([&] { Mode().engine(model); }), HasSubstr("already belongs to an engine"));
}

TEST(Forward, MovesInputsAndCastsThemOnlyUnderAutoCast) {
  for_each({.stages = {2}, .places = {Place::late}, .dtypes = {at::kHalf}}, [](const Mode& mode) {
    for (const bool casts : {false, true}) {
      Engine engine =
          mode.engine(seeded<Mlp>(0), {casts ? "fp16.auto_cast=true" : "fp16.auto_cast=false"});
      const int result = engine.forward(
          [&](const at::Tensor& floats, const at::Tensor& integers, int other) {
            EXPECT_EQ(floats.device(), mode.device());
            EXPECT_EQ(floats.scalar_type(), casts ? at::kHalf : at::kFloat);
            EXPECT_EQ(integers.scalar_type(), at::kLong);
            return other + 1;
          },
          at::ones({2}), at::arange(2), 6);
      EXPECT_EQ(result, 7);
    }
  });
}

}  // namespace
}  // namespace tessera::testing
