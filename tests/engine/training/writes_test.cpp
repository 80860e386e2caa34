// Writes to weights that are not the same on every rank.

#include <sstream>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

const auto kNamesTheWeight =
    AllOf(HasSubstr("different values of \"1.weight\""), HasSubstr("Engine::with_gathered"));

void expect_the_step_refused(Engine& engine, Net& model) {
  run_batch(engine, model);
  EXPECT_THAT(refusal<PeerError>([&] { engine.step(); }), kNamesTheWeight);
  engine.zero_grad();
}

TEST(ALoadOnOneRank, IsRefusedUntilItIsMadeOnAll) {
  SKIP_UNLESS(world_size() > 1);
  for_each({}, [](const Mode& mode) {
    auto model = seeded<Mlp>(0);
    // A weight that is sharded refuses torch::load by itself.
    Engine engine = mode.engine(model, {"zero_optimization.stage3_param_persistence_threshold=99"});
    const auto load = [&] {
      std::stringstream archive;
      torch::save(seeded<Mlp>(7), archive);
      torch::load(model, archive);
    };
    if (rank() == 0) load();
    const TemporaryFolder folder = TemporaryFolder::shared();
    const std::vector<std::function<void()>> calls = {
        [&] { engine.state_dict(); }, [&] { engine.get_parameter("0.weight"); },
        [&] { engine.save_checkpoint(folder.path()); },
        [&] { engine.save_16bit_model(folder.path(), at::kBFloat16); },
        [&] { train(engine, *model, 1); }};
    for (const auto& call : calls) {
      EXPECT_THAT(refusal<PeerError>(call), HasSubstr("different values of \"0.weight\""));
    }
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
    engine.zero_grad();
    load();
    Reference reference(seeded<Mlp>(7));
    expect_parity(engine, *model, reference, 2);
  });
}

TEST(AWriteOnOneRank, IsRefusedByTheNextStepWhateverItsRoute) {
  SKIP_UNLESS(world_size() > 1);
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Mlp>(0));
    const at::Tensor& weight = model->layers[1]->weight;
    const bool writes = rank() == world_size() - 1;
    const auto poke = [&] {
      const at::NoGradGuard no_grad;
      if (writes) weight[12][4].add_(1e-6);
    };
    std::vector<std::function<void()>> routes = {
        [&] { engine.forward(poke); },
        [&] { engine.forward([&] { writes ? void(weight.data().neg_()) : void(); }); },
        [&] {
          writes ? weight.set_data(at::ones({13, 5})) : void();
        },
        [&] { engine.with_gathered({"1.bias"}, poke); }};
    if (mode.stage < 3) routes.emplace_back(poke);
    if (mode.stage < 3 && mode.place == Place::cpu) {
      routes.emplace_back([&] { *weight.data_ptr<float>() += writes ? 1 : 0; });
    }
    for (const auto& route : routes) {
      const at::Tensor right = engine.get_parameter("1.weight");
      route();
      expect_the_step_refused(engine, *model);
      engine.set_parameter("1.weight", right);
      expect_parity(engine, *model, reference, 1);
    }
  };
  for_each({}, body);
  for_each({.stages = {2, 3}, .offloads = {Offload::cpu}, .places = {Place::late}}, body);
}

TEST(AWriteOnOneRank, IsNotLostInAWriteToItsNeighbours) {
  SKIP_UNLESS(world_size() > 1);
  const TemporaryFolder folder = TemporaryFolder::shared();
  Mode()
      .engine(seeded<Mlp>(1, std::vector<int64_t>{7, 5}))
      .save_16bit_model(folder.path(), at::kBFloat16);
  for_each({}, [&](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    if (rank() == 0) model->layers[1]->weight.set_data(at::ones({13, 5}));
    engine.set_parameter("1.bias", at::zeros({13}));
    EXPECT_THAT(refusal<PeerError>([&] { engine.load_weights(folder.path(), {.strict = false}); }),
                kNamesTheWeight);
    expect_the_step_refused(engine, *model);
    if (mode.stage == 3) {
      EXPECT_THAT(refusal<PeerError>([&] { engine.destroy(); }), kNamesTheWeight);
    }
    engine.with_gathered({"1"}, [&] { model->layers[1]->weight.data().fill_(2); });
    EXPECT_TRUE(near(engine.state_dict()["1.weight"], at::full({13, 5}, 2.0), 0));
  });
}

TEST(AWriteOnOneRank, IsMendedByTheSameWriteInsideWithGatheredWhereverItsShardLies) {
  SKIP_UNLESS(world_size() > 1);
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 3}.engine(model);
  for (const auto& item : model->named_parameters()) {
    if (item->numel() <= 4) continue;  // It is not sharded.
    const auto write = [&] { rank() == 0 ? item->set_data(at::ones(item->sizes())) : void(); };
    write();
    engine.with_gathered({item.key()}, [] {});
    EXPECT_THAT(refusal<PeerError>([&] { train(engine, *model, 1); }), HasSubstr(item.key()));
    engine.zero_grad();
    engine.with_gathered({item.key()}, write);
    EXPECT_TRUE(near(engine.state_dict()[item.key()], at::ones(item->sizes()), 0));
    train(engine, *model, 1);
  }
}

TEST(AWriteOnOneRank, IsForgottenOnceACheckpointIsLoaded) {
  for_each({}, [](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    engine.save_checkpoint(folder.path());
    if (rank() == 0) model->layers[1]->weight.set_data(at::ones({13, 5}));
    engine.load_checkpoint(folder.path());
    Reference reference(seeded<Mlp>(0));
    expect_parity(engine, *model, reference, 1);
  });
}

TEST(AWriteOnOneRank, ThatChangesNothingIsNoFault) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    engine.forward(
        [&] { rank() == 0 ? void(model->layers[1]->weight.data().clamp_(-9, 9)) : void(); });
    Reference reference(seeded<Mlp>(0));
    expect_parity(engine, *model, reference, 1);
  });
}

TEST(AWriteOnOneRank, ToAFrozenWeightIsFoundAtOnceOrWithinAHundredUpdates) {
  SKIP_UNLESS(world_size() > 1);
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 2}.engine(model, {"tessera.freeze=[{match: ['1']}]"});
  const at::Tensor& weight = model->layers[1]->weight;
  train(engine, *model, 2);
  if (rank() == 1) weight.neg_();
  expect_the_step_refused(engine, *model);
  if (rank() == 1) weight.data().neg_();
  train(engine, *model, 1);
  if (rank() == 1) weight.data().neg_();
  EXPECT_THAT(refusal<PeerError>([&] { train(engine, *model, 100); }), kNamesTheWeight);
}

TEST(AWriteThroughThePointerOfAGatheredWeight, IsRefused) {
  const auto model = seeded<Mlp>(0);
  model->route = [](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
    at::Tensor y = net.forward(x);
    *net.layers[2]->weight.data_ptr<float>() = 0;
    return y;
  };
  Engine engine = Mode{.stage = 3}.engine(model);
  EXPECT_THAT(refusal<Error>([&] { run_batch(engine, *model); }),
              HasSubstr("was written through its pointer"));
  model->route = {};
  Reference reference(seeded<Mlp>(0));
  expect_parity(engine, *model, reference, 2);
}

struct Bounded : Net {
  Bounded() {
    register_module("embedding", embedding);
    register_module("bag", bag);
    register_module("head", head);
  }
  at::Tensor loss(const Batch& batch) override {
    at::Tensor x = embedding(batch.tokens(20, {3}));
    if (x.is_cpu() && has_bag) x = x + bag->forward(batch.tokens(20, {3, 2}, 2));
    return (head(x) - batch.normal({3, 2}, 1)).square().mean();
  }
  torch::nn::Embedding embedding{torch::nn::EmbeddingOptions(20, 6).max_norm(1)};
  torch::nn::EmbeddingBag bag{torch::nn::EmbeddingBagOptions(20, 6).max_norm(0.5).norm_type(1)};
  torch::nn::Linear head{6, 2};
  bool has_bag = true;
};

TEST(AnEmbeddingWithMaxNorm, TrainsAsInOneProcess) {
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Bounded>(0);
    const auto plain = seeded<Bounded>(0);
    plain->has_bag = mode.place == Place::cpu;
    Engine engine = mode.engine(model);
    Reference reference(plain, mode.accumulation);
    expect_parity(engine, *model, reference, 4);
  };
  for_each_stage_and_offload(body, 2);
}

}  // namespace
}  // namespace tessera::testing
