#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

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
