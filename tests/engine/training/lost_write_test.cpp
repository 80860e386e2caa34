#include <optional>

#include "tests/engine/harness/reference.h"
#include "tests/host/scratch.h"

namespace tessera::testing {
namespace {

const Modes kOnDisk{
    .stages = {3}, .offloads = {Offload::nvme}, .places = {Place::cpu, Place::late}};

/// The message of what `action` throws while the last rank's disk takes no writes.
std::string error_on_a_full_disk(const std::function<void()>& action) {
  std::string message;
  std::optional<test::FullDisk> full;
  if (rank() == world_size() - 1) full.emplace(0);
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  return message;
}

TEST(ALostWrite, OfGradientsStopsEveryUseOfThemUntilZeroGrad) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  for_each(kOnDisk, [&](const Mode& mode) {
    for (const bool insists : {true, false}) {
      const auto model = seeded<Mlp>(0);
      Engine engine = mode.engine(model, {"zero_optimization.offload_param.device=none"});
      train(engine, *model, 1);
      engine.wait_for_update();
      EXPECT_THAT(error_on_a_full_disk([&] { train(engine, *model, 1); }),
                  HasSubstr("cannot write the swap file"));
      if (insists) {
        const auto save = [&] { engine.save_checkpoint(folder.path()); };
        EXPECT_THAT(refusal<Error>(save), HasSubstr("swap file"));
        for (const std::function<void()>& use : std::vector<std::function<void()>>{
                 save, [&] { engine.step(); }, [&] { run_batch(engine, *model); },
                 [&] { engine.get_gradient("0.weight"); }}) {
          EXPECT_THAT(refusal<Error>(use), HasSubstr("call Engine::zero_grad"));
        }
      }
      engine.zero_grad();
      Reference reference(seeded<Mlp>(0));
      reference.train(1);
      expect_parity(engine, *model, reference, 2);
    }
  });
}

TEST(ALostWrite, OfAnAverageStopsTheEngineUntilACheckpointIsLoaded) {
  for_each(kOnDisk, [&](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    Ema ema(engine, 0.5);
    train(engine, *model, 1);
    engine.save_checkpoint(folder.path());
    EXPECT_THAT(error_on_a_full_disk([&] { ema.update(); }),
                HasSubstr("cannot write the swap file"));
    const auto save = [&] { engine.save_checkpoint(folder.path()); };
    EXPECT_THAT(refusal<Error>(save), HasSubstr("swap file"));
    EXPECT_ANY_THROW(engine.load_checkpoint(folder.path(), {.tag = "absent"}));
    EXPECT_THAT(refusal<Error>(save), HasSubstr("start again from a checkpoint"));

    engine.load_checkpoint(folder.path());
    Reference reference(seeded<Mlp>(0));
    reference.train(1);
    expect_parity(engine, *model, reference, 2);
  });
}

TEST(ALostWrite, OfAnAverageThatNeverCameToBeCostsNothing) {
  for_each(kOnDisk, [&](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Mlp>(0));
    expect_parity(engine, *model, reference, 1);
    EXPECT_THAT(error_on_a_full_disk([&] { const Ema ema(engine, 0.5); }), HasSubstr("swap file"));
    expect_parity(engine, *model, reference, 2);
  });
}

TEST(ALostWrite, OfAnEditIsReportedByDestroy) {
  SKIP_UNLESS(world_size() == 1);
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{3, Offload::nvme}.engine(model);
  const auto edit_and_end = [&] {
    engine.with_gathered({"0.weight"}, [&] { model->layers[0]->weight.detach().zero_(); });
    engine.destroy();
  };
  EXPECT_THAT(error_on_a_full_disk(edit_and_end), HasSubstr("cannot write the swap file"));
}

}  // namespace
}  // namespace tessera::testing
