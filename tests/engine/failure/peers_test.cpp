#include <csignal>
#include <thread>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

/// `argument` is a stage, a transport and what rank 1 does in its third backward: "2 gloo dies".
const Scenario kMishap("mishap", [](const std::string& argument) {
  at::set_num_threads(1);
  const std::string mishap = argument.substr(argument.rfind(' ') + 1);
  // A death must be noticed by itself, long before the time-out.
  World::from_environment({.timeout = std::chrono::seconds(mishap == "stalls" ? 10 : 600),
                           .shared_memory = argument.find("gloo") == std::string::npos});
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = argument[0] - '0'}.engine(model, {"tessera.unit_size=1"});
  model->layers[1]->weight.register_hook([&](const at::Tensor& /*gradient*/) {
    if (rank() != 1 || engine.global_steps() < 2) return;
    if (mishap == "throws") throw std::runtime_error("bad luck");
    if (mishap == "dies") raise(SIGKILL);
    std::this_thread::sleep_for(std::chrono::hours(1));
  });
  train(engine, *model, 5);
});

// F43
TEST(APeer, ThatThrowsOrDiesInBackwardFailsTheOthersByName) {
  for (const std::string way : {"1 gloo", "3 gloo", "1 memory", "3 memory"}) {
    const auto thrown = kMishap.run({.ranks = 3, .argument = way + " throws"});
    const auto died = kMishap.run({.ranks = 2, .argument = way + " dies"});
    for (const RankOutcome& outcome : {thrown[0], thrown[2], died[0]}) {
      EXPECT_EQ(outcome.exit_code, 1) << outcome.output;
      EXPECT_THAT(outcome.output, AllOf(HasSubstr("Engine::backward"), HasSubstr("rank 1")));
    }
    EXPECT_THAT(thrown[0].output, HasSubstr("bad luck"));
  }
}

// F43
TEST(APeer, ThatStallsInBackwardFailsTheOthersAfterTheTimeOut) {
  for (const std::string way : {"2 gloo", "3 memory"}) {
    const auto outcomes = kMishap.run({.argument = way + " stalls", .stalled = {1}});
    EXPECT_EQ(outcomes[0].exit_code, 1) << outcomes[0].output;
    EXPECT_THAT(outcomes[0].output, HasSubstr("Engine::backward: rank 0 waited 10 s for rank 1"));
  }
}

/// `argument` is a launcher whose variables replace torchrun's, or a variable to spoil.
const Scenario kLaunched("launched", [](const std::string& argument) {
  const int own = rank();
  const std::string number = std::to_string(own);
  std::vector<std::pair<const char*, std::string>> variables;
  if (argument == "mpirun") {
    variables = {{"OMPI_COMM_WORLD_SIZE", "2"},
                 {"OMPI_COMM_WORLD_RANK", number},
                 {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  } else if (argument == "srun") {
    variables = {{"SLURM_STEP_NUM_TASKS", "2"},
                 {"SLURM_PROCID", number},
                 {"SLURM_STEP_NUM_NODES", "2"},
                 {"SLURM_STEP_NODELIST", "127.0.0.[1-2,7],other"}};
  } else {
    variables = {{"WORLD_SIZE", "2"}, {"RANK", argument}};
  }
  for (const char* name : {"WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"})
    unsetenv(name);
  for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
  const World world = World::from_environment();
  EXPECT_EQ(world.local_rank(), own);
  EXPECT_EQ(world.all_reduce(world.rank() + 1), 3);
});

TEST(TheEnvironment, OfOpenMpiOrSlurmConnectsTheRanks) {
  for (const std::string launcher : {"mpirun", "srun"}) {
    for (const RankOutcome& outcome : kLaunched.run({.argument = launcher})) {
      EXPECT_EQ(outcome.exit_code, 0) << launcher << ": " << outcome.output;
    }
  }
}

TEST(TheEnvironment, IsRefusedByVariableWhereItMakesNoSense) {
  EXPECT_THAT(kLaunched.run({.ranks = 1, .argument = "2"})[0].output, HasSubstr("RANK is \"2\""));
  EXPECT_THAT(kLaunched.run({.ranks = 1, .argument = "0"})[0].output,
              HasSubstr("MASTER_ADDR is not set"));
}

}  // namespace
}  // namespace tessera::testing
