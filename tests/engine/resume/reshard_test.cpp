#include "tests/engine/harness/optimizers.h"
#include "tests/engine/resume/forked.h"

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
