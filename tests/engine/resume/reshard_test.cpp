#include "tests/engine/harness/forked.h"
#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

constexpr int kGlobalSlots = 12;

/// The weights of the run that resumes have another memory format, too.
std::shared_ptr<Oddities> model_for(bool resuming) {
  auto model = seeded<Oddities>(resuming ? 1 : 0);
  if (resuming) model->transposed.set_data(model->transposed.contiguous());
  return model;
}

OptimizerPtr optimizer_for(bool opaque, const Groups& groups) {
  if (opaque) return std::make_shared<Saving<PlainLamb>>(groups, 0.01);
  return std::make_shared<torch::optim::AdamW>(groups, gentle_adamw());
}

// F34
TEST(Resuming, OnOtherRanksAndStagesGoesOnWithinRounding) {
  for (const bool opaque : {false, true}) {
    const TemporaryFolder folder;
    const auto run = [&](const World& world, Mode mode, bool resuming) {
      mode.accumulation = kGlobalSlots / world.size();
      const auto model = model_for(resuming);
      const auto factory = [&](const Groups& groups) { return optimizer_for(opaque, groups); };
      Engine engine = mode.engine(model, {}, {.optimizer = factory, .world = world});
      if (resuming) engine.load_checkpoint(folder.path());
      train(engine, *model, 3);
      if (!resuming) return void(engine.save_checkpoint(folder.path()));
      const auto plain = model_for(false);
      Reference reference(plain, kGlobalSlots, optimizer_for(opaque, one_group(*plain)));
      reference.train(6);
      EXPECT_TRUE(same_weights(engine.state_dict(), *plain)) << mode.name();
    };
    ASSERT_THAT(Forks(2, [&](const World& world) { run(world, {.stage = 2}, false); }).wait(),
                ::testing::Each(0));
    for (const int ranks : {1, 3, 4}) {
      const Forks resumed(ranks, [&](const World& world) {
        for (const Mode& mode :
             {Mode{.stage = 0}, Mode{.stage = 1}, Mode{.stage = 3, .offload = Offload::nvme}}) {
          run(world, mode, true);
        }
      });
      EXPECT_THAT(resumed.wait(), ::testing::Each(0)) << ranks << " ranks";
    }
  }
}

// F34
TEST(Resuming, OnOtherRanksKeepsEveryBitOfTheMastersAndMoments) {
  const TemporaryFolder folder;
  const std::filesystem::path saved_values = folder.path() / "values.pt";
  const auto values_of = [](Engine& engine) {
    std::vector<at::Tensor> values = engine.state_dict().values();
    for (const char* name : {"wide.weight", "transposed", "scalar"}) {
      for (const auto& item : engine.get_optimizer_state(name)) values.push_back(item.value());
    }
    return values;
  };
  const Forks first(2, [&](const World& world) {
    const auto model = model_for(false);
    Engine engine = Mode{.stage = 2, .dtype = at::kBFloat16}.engine(model, {}, {.world = world});
    train(engine, *model, 3);
    engine.save_checkpoint(folder.path());
    const std::vector<at::Tensor> values = values_of(engine);
    if (world.rank() == 0) torch::save(values, saved_values.string());
  });
  ASSERT_THAT(first.wait(), ::testing::Each(0));
  const Modes modes{.stages = {0, 3},
                    .offloads = {Offload::cpu},
                    .places = {Place::late},
                    .dtypes = {at::kBFloat16}};
  for (const int ranks : {1, 3}) {
    const Forks resumed(ranks, [&](const World& world) {
      std::vector<at::Tensor> expected;
      torch::load(expected, saved_values.string());
      for_each(modes, [&](const Mode& mode) {
        Engine engine = mode.engine(model_for(true), {}, {.world = world});
        engine.load_checkpoint(folder.path());
        const std::vector<at::Tensor> values = values_of(engine);
        ASSERT_EQ(values.size(), expected.size());
        for (size_t i = 0; i < values.size(); ++i)
          EXPECT_TRUE(near(values[i], expected[i], 0)) << i;
      });
    });
    EXPECT_THAT(resumed.wait(), ::testing::Each(0)) << ranks << " ranks";
  }
}

// F32 and F35. Under SGD with gradients of one, a weight moves by the rate that is really applied.
TEST(Resuming, InFreshProcessesWithAWipedSwapFolderAppliesTheUnbrokenRates) {
  const TemporaryFolder folder;
  const std::filesystem::path swap = folder.path() / "swap";
  const std::vector<std::string> settings{
      "optimizer={type: 'SGD', params: {lr: 0.1}}",
      "scheduler={type: 'CosineAnnealingLR', params: {T_max: 10}}",
      "zero_optimization.offload_optimizer.nvme_path=" + swap.string(),
      "zero_optimization.offload_param.nvme_path=" + swap.string()};
  for (const int64_t end : {5, 7, 9, 10}) {
    ASSERT_TRUE(create_directory(swap));
    const Forks run(2, [&](const World& world) {
      const auto model = std::make_shared<Probe>(std::vector<int64_t>{64});
      Engine engine =
          Mode{.stage = 3, .offload = Offload::nvme}.engine(model, settings, {.world = world});
      ASSERT_EQ(engine.load_checkpoint(folder.path()).has_value(), end > 5);
      double weight = 1;
      for (int step = 0; step < end; ++step) {
        weight -= 0.05 * (1 + std::cos(M_PI * step / 10));
        if (step < engine.global_steps()) continue;
        engine.backward(engine.forward([&] { return model->loss({at::ones({64})}); }));
        engine.step();
        EXPECT_TRUE(near(engine.get_parameter("p0"), at::full({64}, weight), 1e-6)) << step;
      }
      engine.save_checkpoint(folder.path());
    });
    ASSERT_THAT(run.wait(), ::testing::Each(0));
    EXPECT_TRUE(exists(folder.path() / c10::str("global_step", end)));
    EXPECT_EQ(rmdir(swap.c_str()), 0) << "a swap file was left";
  }
}

TEST(Resuming, InAnotherPrecisionKeepsTheMasters) {
  const TemporaryFolder folder;
  const Forks run(2, [&](const World& world) {
    const auto model = seeded<Mlp>(0);
    Engine engine = Mode{.stage = 1, .dtype = at::kBFloat16}.engine(model, {}, {.world = world});
    train(engine, *model, 3);
    engine.save_checkpoint(folder.path());
    for (const at::ScalarType dtype : {at::kFloat, at::kHalf}) {
      Engine other = Mode{.stage = 3, .dtype = dtype}.engine(seeded<Mlp>(1), {}, {.world = world});
      other.load_checkpoint(folder.path());
      EXPECT_TRUE(identical(other.state_dict(), engine.state_dict()));
    }
  });
  EXPECT_THAT(run.wait(), ::testing::Each(0));
}

TEST(Resuming, InsideAWindowOnOtherRanksIsRefusedWithTheWayOut) {
  const TemporaryFolder folder;
  for (const int ranks : {2, 1}) {
    const Forks run(ranks, [&](const World& world) {
      const auto model = seeded<Mlp>(0);
      Engine engine = Mode{.accumulation = 2}.engine(model, {}, {.world = world});
      run_batch(engine, *model);
      engine.step();
      if (ranks == 2) return void(engine.save_checkpoint(folder.path()));
      EXPECT_THAT(refusal<FileError>([&] { engine.load_checkpoint(folder.path()); }),
                  HasSubstr("inside an accumulation window of 2 micro-batches on 2 ranks"));
    });
    EXPECT_THAT(run.wait(), ::testing::Each(0));
  }
}

}  // namespace
}  // namespace tessera::testing
