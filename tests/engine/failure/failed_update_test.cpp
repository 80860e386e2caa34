#include <sys/resource.h>

#include "tests/engine/harness/forked.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

/// The last rank's disk takes no more writes once backward has ended.
void step_onto_a_full_disk(Engine& engine, Mlp& model) {
  run_batch(engine, model);
  // At stage 3, gradients go to the disk too, and reading one waits until it is there.
  for (const auto& each : model.named_parameters()) engine.get_gradient(each.key());
  if (engine.rank() == engine.world_size() - 1) {
    signal(SIGXFSZ, SIG_IGN);
    const rlimit none{0, RLIM_INFINITY};
    setrlimit(RLIMIT_FSIZE, &none);
  }
  EXPECT_EQ(engine.step(), StepResult::applied);
}

void free_the_disk() {
  const rlimit any{RLIM_INFINITY, RLIM_INFINITY};
  setrlimit(RLIMIT_FSIZE, &any);
}

const std::vector<std::string> kOverlapped = {
    "tessera.overlap_update=true", "zero_optimization.offload_param.device=none",
    "zero_optimization.stage3_param_persistence_threshold=0"};

TEST(AFailedOverlappedUpdate, IsThrownOnEveryRankByTheNextCall) {
  for (const Mode& mode : {Mode{2, Offload::nvme}, Mode{3, Offload::nvme, Place::late}}) {
    for (const std::string_view call : {"forward", "backward", "state_dict", "wait_for_update"}) {
      const Forks ranks(3, [&](const World& world) {
        const auto model = seeded<Mlp>(0);
        Engine engine = mode.engine(model, kOverlapped, {.world = world});
        train(engine, *model, 1);
        const auto next = [&] {
          if (call == "state_dict") return void(engine.state_dict());
          if (call == "wait_for_update") return engine.wait_for_update();
          if (call == "backward") return engine.backward({}, {.weight = 0});
          if (mode.stage < 3) return run_batch(engine, *model);
          // Forward is collective there, even one that needs no weight.
          const at::NoGradGuard no_grad;
          engine.forward([] {});
        };
        const auto fail = [&] {
          const SlowUpdates slow(std::chrono::milliseconds(2));
          step_onto_a_full_disk(engine, *model);
          next();
        };
        const std::string message =
            world.rank() == 2 ? refusal<FileError>(fail) : refusal<PeerError>(fail);
        free_the_disk();
        EXPECT_THAT(message, HasSubstr(world.rank() == 2 ? "swap file" : "rank"));
        EXPECT_ANY_THROW(run_batch(engine, *model));
      });
      EXPECT_THAT(ranks.wait(), ElementsAre(0, 0, 0)) << mode.name() << ", " << call;
    }
  }
}

TEST(AFailedOverlappedUpdate, IsMendedByACheckpointOrElseReportedAtTheEnd) {
  const TemporaryFolder folder;
  for (const int stage : {2, 3}) {
    const Forks alone(1, [&](const World& world) {
      const auto model = seeded<Mlp>(0);
      Log log;
      std::optional<Engine> engine = Mode{stage, Offload::nvme}.engine(
          model, kOverlapped, {.world = world, .log = log.sink()});
      train(*engine, *model, 1);
      engine->save_checkpoint(folder.path() / std::to_string(stage));
      step_onto_a_full_disk(*engine, *model);
      const std::string cause = refusal<FileError>([&] { run_batch(*engine, *model); });
      free_the_disk();
      EXPECT_THAT(cause, HasSubstr("swap file"));
      EXPECT_THAT(refusal([&] { run_batch(*engine, *model); }),
                  HasSubstr("an earlier step failed"));

      engine->load_checkpoint(folder.path() / std::to_string(stage));
      train(*engine, *model, 1);
      Reference reference(seeded<Mlp>(0));
      reference.train(2);
      EXPECT_TRUE(same_weights(engine->state_dict(), *reference.model));

      step_onto_a_full_disk(*engine, *model);
      engine.reset();
      free_the_disk();
      EXPECT_THAT(log.text, HasSubstr("the last update failed"));
    });
    EXPECT_THAT(alone.wait(), ElementsAre(0)) << "stage " << stage;
  }
}

}  // namespace
}  // namespace tessera::testing
