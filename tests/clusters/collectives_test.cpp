// What a step asks of the other ranks, and which back end serves it.

#include <gmock/gmock.h>
#include <tessera/tessera.h>
#include <torch/torch.h>

#include <cstdlib>
#include <string>

#include "engine/world/world_access.h"
#include "tests/support/ranks.h"

namespace tessera::testing {
namespace {

struct Stepper {
  Stepper(int stage, const std::vector<std::string>& settings) {
    Config config = Config::from_string(R"({
      train_micro_batch_size_per_gpu: 4
      steps_per_print: 1
      optimizer: {type: "AdamW"}
      zero_optimization: {stage3_param_persistence_threshold: 0}
      tessera: {unit_size: 64}
    })");
    config.set("zero_optimization.stage", stage);
    for (const std::string& setting : settings) config.assign(setting);
    engine.emplace(
        Engine::initialize(model, config, {.log = [](auto /*level*/, auto /*line*/) {}}));
  }

  /// Returns the control exchanges that one whole window has waited for.
  int64_t run_window() {
    const zero::CollectiveOrder& order = WorldAccess::ranks(engine->world()).order();
    const int64_t before = order.blocking_exchanges();
    do {
      engine->backward(engine->forward([&] { return model->forward(torch::randn({4, 8})).sum(); }));
    } while (engine->step() == StepResult::accumulating);
    return order.blocking_exchanges() - before;
  }

  torch::nn::Sequential model{torch::nn::Linear(8, 8), torch::nn::BatchNorm1d(8),
                              torch::nn::Linear(8, 8)};
  std::optional<Engine> engine;
};

int64_t steady_exchanges(int stage, const std::vector<std::string>& settings = {}) {
  Stepper stepper(stage, settings);
  stepper.run_window();
  stepper.run_window();
  return stepper.run_window();
}

void expect_all_to_pass(const Scenario& scenario, const std::string& argument = {}) {
  for (const RankOutcome& outcome : scenario.run({.argument = argument})) {
    EXPECT_EQ(outcome.exit_code, 0) << outcome.output;
  }
}

const Scenario kExchanges("exchanges", [](const std::string& /*argument*/) {
  const TemporaryFolder swap;
  for (const int stage : {0, 1, 2, 3}) {
    const int forward = stage == 3 ? 1 : 0;
    EXPECT_EQ(steady_exchanges(stage), 3 + forward) << stage;
    EXPECT_EQ(steady_exchanges(stage, {"gradient_accumulation_steps=3"}), 1 + 3 * (2 + forward))
        << stage;
    if (stage == 0) continue;
    const std::string offload = "zero_optimization.offload_optimizer.";
    EXPECT_EQ(steady_exchanges(stage, {offload + "device=cpu"}), 3 + forward) << stage;
    // One more confirms that every rank's disk has taken the update. At stage 3 the update is
    // overlapped, and only its worker waits for that one.
    EXPECT_EQ(steady_exchanges(
                  stage, {offload + "device=nvme", offload + "nvme_path=" + swap.path().string()}),
              4)
        << stage;
  }
  const World world = World::from_environment();
  const int64_t before = WorldAccess::ranks(world).order().blocking_exchanges();
  world.all_reduce(1.0);
  EXPECT_EQ(WorldAccess::ranks(world).order().blocking_exchanges() - before, 1);
});

TEST(AStep, WaitsForThreeControlExchangesAndAtStage3ForFour) { expect_all_to_pass(kExchanges); }

const Scenario kCpuBackend("cpu_backend", [](const std::string& name) {
  setenv("TESSERA_CPU_BACKEND", name.c_str(), 1);
  Stepper stepper(2, {});
  stepper.run_window();
  EXPECT_EQ(WorldAccess::ranks(stepper.engine->world()).stream(at::kCPU).has_library(),
            name == "gloo");
});

TEST(TheCpu, RunsGloosOwnCollectivesOnlyWhenAsked) {
  for (const char* name : {"", "gloo"}) expect_all_to_pass(kCpuBackend, name);
  for (const RankOutcome& outcome : kCpuBackend.run({.argument = "glue"})) {
    EXPECT_THAT(outcome.output, ::testing::HasSubstr("unset it or make it gloo"));
  }
}

}  // namespace
}  // namespace tessera::testing
