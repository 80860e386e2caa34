#include "tests/engine/checkpoint/folders.h"
#include "tests/engine/harness/optimizers.h"
#include "tests/engine/harness/parity.h"

namespace tessera::testing {
namespace {

std::string in_groups_of(int size) { return c10::str("tessera.shard_size=", size); }
std::string hpz(int size) { return c10::str("zero_optimization.zero_hpz_partition_size=", size); }

std::vector<int> group_sizes() {
  std::vector<int> sizes;
  for (const int size : {1, 2, 3, world_size()}) {
    if (world_size() % size == 0) sizes.push_back(size);
  }
  return sizes;
}

/// Half of the ranks.
int half() { return world_size() / 2; }

void expect_parity_with(const Mode& mode, const std::vector<std::string>& settings) {
  SCOPED_TRACE(::testing::PrintToString(settings));
  const auto model = seeded<Oddities>(rank());
  std::vector<std::string> all{"gradient_clipping=2", "tessera.unit_size=4000"};
  all.insert(all.end(), settings.begin(), settings.end());
  Engine engine = mode.engine(model, all);
  Reference reference(seeded<Oddities>(0), mode.accumulation);
  reference.clipping = 2;
  if (mode.dtype != at::kFloat)
    reference.compute_with(seeded<Oddities>(0), mode.dtype, engine.loss_scale());
  expect_parity(engine, *model, reference, 3, tolerance_of(mode.dtype));
}

TEST(HybridSharding, MatchesOneProcessInGroupsOfAnySize) {
  for (const int size : group_sizes()) {
    for_each({.stages = {1, 2, 3}, .accumulations = {1, 2}},
             [&](const Mode& mode) { expect_parity_with(mode, {in_groups_of(size)}); });
  }
}

TEST(HybridSharding, MatchesWithOffloadOverlapAndCompactState) {
  const std::vector<std::string> settings{in_groups_of(2), "tessera.overlap_update=true"};
  for_each({{1, 3}, {Offload::cpu}, {Place::late}, {1, 2}},
           [&](const Mode& mode) { expect_parity_with(mode, settings); });
  for_each({{3}, {Offload::nvme}, {Place::early}, {1}, {at::kBFloat16}}, [&](const Mode& mode) {
    expect_parity_with(mode,
                       {in_groups_of(half()), "tessera.master_bits=24", "tessera.moment_bits=16"});
  });
}

TEST(HybridSharding, CountsAGradientOnceHoweverOftenItIsReadOrAddedTo) {
  for_each({{1, 2}, {Offload::none, Offload::cpu}, {Place::late}, {2}}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(rank());
    Engine engine = mode.engine(model, {in_groups_of(2)});
    Reference reference(seeded<Mlp>(0), mode.accumulation);
    while (engine.global_steps() < 2) {
      const at::Tensor loss = engine.forward([&] { return model->loss(next_batch(engine)) / 2; });
      engine.backward(loss, {.retain_graph = true});
      engine.get_gradient("0.weight");
      engine.backward(loss);
      engine.step();
    }
    EXPECT_NEAR(engine.get_global_grad_norm(), reference.train(2).back(), 1e-5);
    EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
  });
}

TEST(HybridSharding, LetsRanksCloseAWindowAtDifferentTimes) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 2, .accumulation = 3}.engine(model, {in_groups_of(2)});
  if (rank() == 0) engine.close_accumulation_window();
  engine.backward(engine.forward([&] { return model->loss({.slot = rank()}); }));
  engine.close_accumulation_window();
  engine.step();
  Reference reference(seeded<Mlp>(0));
  reference.train(1);
  EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
}

TEST(HybridSharding, OffloadsInFp16AMeanAndNotTheSumOfAHeavyWindow) {
  const auto model = std::make_shared<Probe>(std::vector<int64_t>{9000});
  Engine engine = Mode{2, Offload::cpu, Place::late, 3, at::kHalf}.engine(
      model, {in_groups_of(2), "fp16.loss_scale=1", "tessera.unit_size=100"});
  for (const double weight : {1.0, 1000.0, 1000.0}) {
    const at::Tensor loss = engine.forward([&] { return model->loss({at::full({9000}, 1000.0)}); });
    engine.backward(loss, {.weight = weight, .retain_graph = true});
    engine.backward(loss, {.weight = weight});
    engine.step();
  }
  EXPECT_NEAR(engine.get_global_grad_norm() / std::sqrt(9000), 1000, 1);
}

TEST(HybridSharding, RunsAnOptimizerOfOnesOwn) {
  for (const char* per_tensor :
       {"tessera.per_tensor_optimizer=true", "tessera.per_tensor_optimizer=false"}) {
    const auto make = [](const Groups& groups) {
      return std::make_shared<TwiceSgd>(groups, torch::optim::SGDOptions(0.01).momentum(0.5));
    };
    const auto model = seeded<Mlp>(rank());
    Engine engine = Mode{.stage = 3}.engine(model, {in_groups_of(2), per_tensor},
                                            {.optimizer = OptimizerFactory(make)});
    const auto plain = seeded<Mlp>(0);
    Reference reference(plain, 1, make({plain->parameters()}));
    expect_parity(engine, *model, reference, 3);
  }
}

TEST(HybridSharding, WritesACheckpointOnceThatLoadsOnAnyLayout) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = seeded<Oddities>(rank());
  Engine engine = Mode{.stage = 3}.engine(model, {in_groups_of(2)});
  Reference reference(seeded<Oddities>(0));
  expect_parity(engine, *model, reference, 2);
  const fs::path saved = engine.save_checkpoint(folder.path());
  const auto bytes_of = [&](int writer) {
    return fs::file_size(saved / c10::str("rank", writer, ".save1.safetensors"));
  };
  // The other groups' files have only their ranks' generators.
  EXPECT_LT(8 * bytes_of(2), bytes_of(0));
  reference.train(2);
  for (const int size : group_sizes()) {
    const auto other = seeded<Oddities>(7);
    Engine resumed = Mode{.stage = 1 + size % 3}.engine(other, {in_groups_of(size)});
    resumed.load_checkpoint(folder.path());
    train(resumed, *other, 2);
    EXPECT_TRUE(same_weights(resumed.state_dict(), *reference.model)) << size;
  }
}

TEST(HybridSharding, RefusesASizeThatDoesNotDivideTheRanks) {
  EXPECT_THAT(
      refusal<ConfigError>([] { Mode{.stage = 2}.engine(seeded<Mlp>(0), {in_groups_of(5)}); }),
      HasSubstr(world_size() == 4 ? "choose from 1, 2, 4" : "choose from 1, 2, 3, 6"));
}

constexpr const char* kKeepNothing = "zero_optimization.stage3_max_reuse_distance=0";

TEST(SecondaryShards, MatchOneProcess) {
  for_each({{3}, {Offload::none, Offload::cpu}, {Place::cpu, Place::late}, {2}},
           [](const Mode& mode) {
             expect_parity_with(mode, {hpz(half()), kKeepNothing});
           });
}

// The loss is linear in each layer's input, so a stale weight shows in the gradient before it.
TEST(SecondaryShards, AreNeverStaleInBackward) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  using Change = std::function<void(Engine&, Mlp&)>;
  const std::vector<Change> changes{
      [](Engine& engine, Mlp& /*model*/) {
        engine.set_parameter("1.weight", at::ones({13, 5}));
      },
      [](Engine& engine, Mlp& model) {
        engine.with_gathered({"1"}, [&] { model.layers[1]->weight.data().mul_(3); });
      },
      [](Engine& engine, Mlp& model) {
        engine.forward([&] { model.layers[1]->weight.data().mul_(3); });
      },
      [](Engine& /*engine*/, Mlp& model) {
        model.layers[1]->weight.set_data(at::ones({13, 5}));
      },
      [&](Engine& engine, Mlp& /*model*/) { engine.load_checkpoint(folder.path()); },
      [](Engine& engine, Mlp& model) { train(engine, model, 1); },
      // On one rank alone, this changes no value, but outdates its secondary shards.
      [](Engine& engine, Mlp& model) {
        if (engine.rank() == 1) model.layers[0]->bias.set_data(at::zeros({5}));
      }};
  const auto gradient_after = [&](const Change& change, int secondary_size) {
    const auto model = seeded<Mlp>(0);
    Engine engine = Mode{.stage = 3}.engine(
        model,
        {hpz(secondary_size), kKeepNothing, "tessera.unit_size=20", "optimizer.params.lr=0.1"});
    engine.save_checkpoint(folder.path());
    train(engine, *model, 2);
    engine.set_parameter("0.bias", at::zeros({5}));
    // Views of the weights are read only in backward, and no version check refuses them.
    const at::Tensor input = torch::ones({5}, at::requires_grad());
    const at::Tensor loss = engine.forward([&] {
      const at::Tensor sum = model->layers[1]->weight.variable_data().mv(input).sum();
      return sum + 0 * model->layers[2]->weight.sum() + 0 * model->layers[0]->weight.sum();
    });
    change(engine, *model);
    engine.backward(loss);
    return input.grad();
  };
  const at::Tensor unchanged = gradient_after([](Engine& /*engine*/, Mlp& /*model*/) {}, 1);
  for (size_t i = 0; i < changes.size(); ++i) {
    const at::Tensor expected = gradient_after(changes[i], 1);
    EXPECT_TRUE(gradient_after(changes[i], half()).equal(expected)) << "change " << i;
    EXPECT_EQ(expected.equal(unchanged), i + 1 == changes.size()) << "change " << i;
  }
}

}  // namespace
}  // namespace tessera::testing
