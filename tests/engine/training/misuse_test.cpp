#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

/// An engine, and what it must have come to after some updates.
struct Misused {
  explicit Misused(const Mode& mode)
      : engine(mode.engine(model)), reference(seeded<Mlp>(0), mode.accumulation) {}

  void expect_nothing_lost() {
    reference.train(engine.global_steps());
    expect_parity(engine, *model, reference, 1);
  }

  std::shared_ptr<Mlp> model = seeded<Mlp>(0);
  Engine engine;
  Reference reference;
};

TEST(CallsOutOfOrder, AreRefusedAndLoseNothing) {
  for_each({.accumulations = {1, 2}}, [](const Mode& mode) {
    Misused run(mode);
    Engine& engine = run.engine;
    for (int batch = 0; batch < mode.accumulation; ++batch) {
      EXPECT_THAT(refusal([&] { engine.step(); }), HasSubstr("no backward since"));
      run_batch(engine, *run.model);
      EXPECT_THAT(refusal([&] { engine.backward(at::ones({2}).requires_grad_()); }),
                  HasSubstr("must be one number, and is of shape [2]"));
      EXPECT_THAT(refusal([&] { engine.backward({}); }), HasSubstr("and is undefined"));
      EXPECT_THAT(refusal([&] { engine.backward(at::ones({})); }), HasSubstr("does not depend"));
      for (const double weight : {-1.0, double{NAN}, double{INFINITY}}) {
        EXPECT_THAT(refusal([&] { engine.backward(at::ones({}), {.weight = weight}); }),
                    HasSubstr(c10::str("the weight is ", weight)));
      }
      engine.step();
    }
    run.expect_nothing_lost();
  });
}

TEST(CallsOutOfOrder, OnOneRankAreErrorsOnAll) {
  SKIP_UNLESS(world_size() > 1);
  for_each({}, [](const Mode& mode) {
    Misused run(mode);
    const at::Tensor loss =
        run.engine.forward([&] { return run.model->loss(next_batch(run.engine)); });
    EXPECT_THAT(refusal<Error>([&] { run.engine.backward(rank() == 1 ? loss.expand(2) : loss); }),
                HasSubstr("must be one number"));
    EXPECT_THAT(refusal<PeerError>(
                    [&] { rank() == 1 ? void(run.engine.step()) : run.engine.backward(loss); }),
                HasSubstr("rank 1 is at Engine::step"));
    run.expect_nothing_lost();
  });
}

TEST(NestedCalls, AreRefusedAtEveryStage) {
  for_each({}, [](const Mode& mode) {
    Misused run(mode);
    Engine& engine = run.engine;
    Ema ema(engine, 0.5);
    const TemporaryFolder folder;
    const std::vector<std::function<void()>> calls = {
        [&] { engine.backward({}, {.weight = 0}); },
        [&] { engine.step(); },
        [&] { engine.zero_grad(); },
        [&] { engine.save_checkpoint(folder.path()); },
        [&] { engine.load_checkpoint(folder.path()); },
        [&] { engine.destroy(); },
        [&] { ema.update(); }};
    int scopes = 0;
    const auto try_each = [&] {
      ++scopes;
      for (const auto& call : calls) EXPECT_THAT(refusal(call), HasSubstr("cannot run inside"));
    };
    if (mode.stage == 3) engine.forward(try_each);
    engine.forward(
        [&] { EXPECT_THAT(refusal([&] { engine.destroy(); }), HasSubstr("cannot run inside")); });
    engine.with_gathered({"0"}, try_each);
    ema.with_weights(try_each);
    const at::Tensor loss = engine.forward([&] { return run.model->loss(next_batch(engine)); });
    loss.register_hook([&](const at::Tensor& /*gradient*/) { try_each(); });
    engine.backward(loss);
    engine.step();
    EXPECT_EQ(scopes, mode.stage == 3 ? 4 : 3);
    run.expect_nothing_lost();
  });
}

TEST(NestedCalls, WorkInsideForwardBelowStage3) {
  for_each({.stages = {0, 1, 2}}, [](const Mode& mode) {
    Misused run(mode);
    run.engine.forward([&] {
      run.engine.backward(run.model->loss(next_batch(run.engine)));
      run.engine.step();
    });
    run.expect_nothing_lost();
  });
}

TEST(AGraphThatIsSpentOrStale, IsRefusedAndTrainingCanGoOn) {
  for_each({}, [](const Mode& mode) {
    Misused run(mode);
    Engine& engine = run.engine;
    const auto forward = [&] {
      return engine.forward([&] { return run.model->loss(next_batch(engine)); });
    };
    const at::Tensor stale = forward();
    const at::Tensor spent = forward();
    engine.backward(spent);
    engine.step();
    for (const at::Tensor& loss : {stale, spent}) {
      EXPECT_THAT(refusal<c10::Error>([&] { engine.backward(loss); }),
                  HasSubstr(loss.is_same(stale) ? "inplace operation" : "a second time"));
      engine.zero_grad();
    }
    run.expect_nothing_lost();
  });
}

// NOLINTBEGIN(bugprone-use-after-move, clang-analyzer-cplusplus.Move)
TEST(AnEngineOrEma, ThatWasMovedOrDestroyedSaysSo) {
  for_each({.offloads = {Offload::nvme}}, [](const Mode& mode) {
    Misused run(mode);
    const auto expect_gone = [](Engine& engine) {
      const std::vector<std::function<void()>> calls = {
          [&] { engine.forward([] {}); }, [&] { engine.backward({}); },
          [&] { engine.step(); },         [&] { engine.destroy(); },
          [&] { engine.rank(); },         [&] { const Ema late(engine, 0); }};
      for (const auto& call : calls) EXPECT_THAT(refusal(call), HasSubstr("destroyed or moved"));
    };
    Ema ema(run.engine, 0.5);
    Ema moved_ema = std::move(ema);
    EXPECT_THAT(refusal([&] { ema.update(); }), HasSubstr("was moved from"));
    Engine moved = std::move(run.engine);
    expect_gone(run.engine);
    expect_parity(moved, *run.model, run.reference, 1);
    moved_ema.update();
    moved.destroy();
    expect_gone(moved);
    EXPECT_THAT(refusal([&] { moved_ema.update(); }), HasSubstr("was destroyed"));
  });
}
// NOLINTEND(bugprone-use-after-move, clang-analyzer-cplusplus.Move)

}  // namespace
}  // namespace tessera::testing
