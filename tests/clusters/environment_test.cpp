#include "engine/world/environment.h"

#include <c10/util/StringUtil.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "tessera/error.h"

namespace tessera {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// For its lifetime, the environment is these NAME=value words alone. The last of a name wins.
class Variables {
 public:
  explicit Variables(const std::string& text) {
    std::istringstream words(text);
    for (std::string word; words >> word;) entries_[word.substr(0, word.find('='))] = word;
    pointers_.reserve(entries_.size() + 1);
    for (auto& entry : entries_) pointers_.push_back(entry.second.data());
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  ~Variables() { environ = before_; }

 private:
  char** before_ = environ;
  std::map<std::string, std::string> entries_;
  std::vector<char*> pointers_;
};

zero::Rendezvous read_from(const std::string& text) {
  const Variables variables(text);
  return launch_from_environment().rendezvous;
}

// As Slurm 22.05 and Open MPI 4.1 set them.
const std::string kBatch =
    " SLURM_JOB_ID=41 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_JOB_NODELIST=n[08-11] ";
const std::string kStep = kBatch +
                          " SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2"
                          " SLURM_STEP_NODELIST=n[09,11] SLURM_PROCID=3 SLURMD_NODENAME=n11 ";
const std::string kMpirun =
    " OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=2"
    " OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=1905131521 ";

TEST(Slurm, ABatchScriptWithoutSrunIsOneRank) { EXPECT_EQ(read_from(kBatch).size, 1); }

TEST(TheLaunchedRank, IsThatOfTheInnermostLauncher) {
  for (const auto& [text, rank] : {std::pair(std::string(), 0),
                                   {kBatch, 0},
                                   {kStep, 3},
                                   {kStep + kMpirun, 5},
                                   {kStep + "WORLD_SIZE=2 RANK=1", 1}}) {
    const Variables variables(text);
    EXPECT_EQ(launched_rank(), rank) << text;
  }
}

TEST(Slurm, Rank0IsOnTheFirstNodeOfTheStep) {
  const std::map<std::string, std::string> first_of = {{"n[09,11]", "n09"},
                                                       {"gpu-a,gpu-b", "gpu-a"},
                                                       {"a-1-[003-005,9],b[1-2]", "a-1-003"},
                                                       {"r[1-2]n[07-08],x", "r1n07"},
                                                       {"n[7].lab,n8", "n7.lab"}};
  const std::string before = kStep + "SLURM_STEP_NODELIST=";
  for (const auto& [list, first] : first_of) EXPECT_EQ(read_from(before + list).host, first);
  EXPECT_EQ(read_from(kStep + "SLURM_STEP_NUM_NODES=1").host, "127.0.0.1");
  EXPECT_EQ(read_from(kStep + "MASTER_ADDR=fast0").host, "fast0");
}

TEST(Slurm, Rank0OnAnotherNodeAsksForTheAddress) {
  EXPECT_THAT([] { read_from(kStep + "SLURM_PROCID=0"); },
              ThrowsMessage<UsageError>(HasSubstr("rank 0 on n09, but it runs on n11")));
}

TEST(Slurm, JobsAndStepsThatShareANodeGetPortsOfTheirOwn) {
  std::set<int> ports;
  for (int job = 990; job < 1010; ++job) {
    for (int step = 0; step < 3; ++step) {
      ports.insert(read_from(c10::str(kStep, "SLURM_JOB_ID=", job, " SLURM_STEP_ID=", step)).port);
    }
  }
  EXPECT_EQ(ports.size(), 60U);
  EXPECT_GE(*ports.begin(), 20000);
  EXPECT_LT(*ports.rbegin(), 29500);
  EXPECT_EQ(read_from(kStep).port, read_from(kStep + "SLURM_PROCID=1").port);
  EXPECT_EQ(read_from(kStep + "MASTER_PORT=1234").port, 1234);
}

TEST(Slurm, AScriptMayExportWorldSizeAndLeaveTheRankToSrun) {
  EXPECT_EQ(read_from(kStep + "WORLD_SIZE=4").rank, 3);
  EXPECT_EQ(read_from(kStep + "WORLD_SIZE=1").size, 1);
  EXPECT_THAT([] { read_from(kStep + "WORLD_SIZE=8"); },
              ThrowsMessage<UsageError>(HasSubstr("WORLD_SIZE is set but RANK is not")));
}

TEST(Slurm, ALauncherInsideItWins) {
  const zero::Rendezvous mpi = read_from(kStep + kMpirun);
  EXPECT_EQ(mpi.rank, 5);
  EXPECT_EQ(mpi.size, 8);
  EXPECT_EQ(mpi.host, "n08");
  EXPECT_EQ(mpi.port, read_from(kBatch + kMpirun).port);
  EXPECT_EQ(read_from(kStep + "WORLD_SIZE=4 RANK=1 MASTER_ADDR=n09").rank, 1);
}

TEST(OpenMpi, OnSeveralMachinesAsksForTheAddress) {
  EXPECT_THAT([] { read_from(kMpirun); },
              ThrowsMessage<UsageError>(HasSubstr("mpirun -x MASTER_ADDR=")));
  EXPECT_EQ(read_from(kMpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=8").host, "127.0.0.1");
}

TEST(Mpich, WinsOverTheStepOfItsProxiesButIsNotTakenForSrun) {
  const std::string hydra = " PMI_SIZE=6 PMI_RANK=5 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3 ";
  const zero::Rendezvous in_a_job = read_from(kStep + hydra);
  EXPECT_EQ(in_a_job.rank, 5);
  EXPECT_EQ(in_a_job.size, 6);
  EXPECT_EQ(in_a_job.host, "n08");
  EXPECT_EQ(read_from(hydra + "MPI_LOCALNRANKS=6").host, "127.0.0.1");
  EXPECT_THAT([&] { read_from(hydra); },
              ThrowsMessage<UsageError>(HasSubstr("MASTER_ADDR is not set")));
  EXPECT_EQ(read_from(kStep + "PMI_SIZE=4 PMI_RANK=3").host, "n09");
}

TEST(Mpich, JobsThatShareANodeGetPortsOfTheirOwn) {
  const std::string hydra = " PMI_SIZE=2 PMI_RANK=1 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 ";
  EXPECT_NE(read_from(kStep + hydra).port, read_from(kStep + hydra + "SLURM_JOB_ID=42").port);
  // The ranks on mpiexec's own machine may be in no step.
  EXPECT_EQ(read_from(kStep + hydra).port, read_from(kBatch + hydra).port);
}

// As MPICH 4.0's mpiexec -pmi-port sets them.
TEST(Mpich, RanksThatAreNotToldTheirNumberDoNotTrainAlone) {
  const std::string hydra = " PMI_PORT=n08:44559 PMI_ID=0 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 ";
  for (const std::string& around : {std::string(), kStep}) {
    EXPECT_THAT([&] { read_from(around + hydra); },
                ThrowsMessage<UsageError>(HasSubstr("-pmi-port")));
  }
  EXPECT_EQ(read_from(hydra + "MPI_LOCALNRANKS=1").size, 1);
  EXPECT_EQ(read_from(hydra + "WORLD_SIZE=2 RANK=1 MASTER_ADDR=n08").rank, 1);
}

TEST(Pmi, AloneIsJoinedOrAsksForTheAddress) {
  const std::string pmi = " PMI_SIZE=2 PMI_RANK=1 ";
  EXPECT_THAT([&] { read_from(pmi); },
              ThrowsMessage<UsageError>(HasSubstr("PMI_SIZE is 2 but MASTER_ADDR is not set")));
  EXPECT_THAT([] { read_from("PMI_SIZE=2"); },
              ThrowsMessage<UsageError>(HasSubstr("PMI_RANK is not")));
  // The second is inside the step that has started its launcher.
  for (const std::string& around : {std::string(), kStep}) {
    const zero::Rendezvous joined = read_from(around + pmi + "MASTER_ADDR=n08");
    EXPECT_EQ(joined.rank, 1);
    EXPECT_EQ(joined.size, 2);
  }
}

TEST(OtherLaunchers, AreJoinedInsideAStepOfSlurm) {
  for (const std::string own :
       {"FLUX_JOB_SIZE=6 FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=2 FLUX_JOB_NNODES=1",
        "PMI_SIZE=6 PMI_RANK=5 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=6",
        "HOROVOD_SIZE=6 HOROVOD_RANK=5 HOROVOD_LOCAL_RANK=2 HOROVOD_LOCAL_SIZE=6",
        "JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_LOCAL_RANK=2 "
        "JSM_NAMESPACE_LOCAL_SIZE=6",
        "MV2_COMM_WORLD_SIZE=6 MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_LOCAL_RANK=2 "
        "MV2_COMM_WORLD_LOCAL_SIZE=6"}) {
    const Variables variables(kStep + own);
    const Launch launch = launch_from_environment();
    EXPECT_EQ(launch.rendezvous.size, 6) << own;
    EXPECT_EQ(launch.rendezvous.rank, 5) << own;
    EXPECT_EQ(launch.local_rank, 2) << own;
    EXPECT_EQ(launch.rendezvous.host, "127.0.0.1") << own;
  }
}

TEST(ASignOfOtherRanks, IsRefusedWithoutTheirNumber) {
  const std::string lone_step = kStep + "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 ";
  for (const std::string sign : {"RANK=1", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2", "PMI_RANK=3",
                                 "PMIX_RANK=1", "PALS_LOCAL_SIZE=4", "ALPS_APP_PE=1"}) {
    for (const std::string& around : {std::string(), lone_step}) {
      EXPECT_THAT([&] { read_from(around + sign); }, ThrowsMessage<UsageError>(HasSubstr(sign)));
    }
    EXPECT_EQ(read_from(sign + " WORLD_SIZE=1").size, 1);
  }
  EXPECT_EQ(read_from("RANK=0 LOCAL_RANK=0 PMIX_RANK=0").size, 1);
}

TEST(RanksOnOneMachine, MeetOnLoopbackUnlessTheirLauncherServesTheStore) {
  const std::string local = "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 RANK=0 MASTER_ADDR=n08 ";
  EXPECT_EQ(read_from(local).host, "127.0.0.1");
  EXPECT_EQ(read_from(local + "TORCHELASTIC_USE_AGENT_STORE=True").host, "n08");
  EXPECT_EQ(read_from(local + "LOCAL_WORLD_SIZE=1").host, "n08");
}

TEST(TheRanksFlag, StartsRanksOnlyWhereNoLauncherHas) {
  const auto launched = [](const std::string& text, int ranks) {
    const Variables variables(text);
    return is_launched_as_one_of(ranks);
  };
  EXPECT_FALSE(launched("", 4));
  EXPECT_FALSE(launched(kBatch + "WORLD_SIZE=4", 4));
  EXPECT_FALSE(launched(kStep + "SLURM_STEP_NUM_TASKS=1", 4));
  EXPECT_TRUE(launched(kStep, 4));
  EXPECT_TRUE(launched(kMpirun, 8));
  EXPECT_TRUE(launched("WORLD_SIZE=2 RANK=0", 2));
  EXPECT_FALSE(launched(kStep, 1));
  EXPECT_FALSE(launched(kMpirun, 2));
  const std::string shell = kStep + "SLURM_PROCID=0 SLURM_PTY_PORT=40000 ";
  EXPECT_FALSE(launched(shell, 4));
  EXPECT_TRUE(launched(shell + "WORLD_SIZE=4 RANK=1", 4));
  EXPECT_TRUE(launched(shell + kMpirun, 8));
  EXPECT_THAT([&] { launched("WORLD_SIZE=8 RANK=0", 2); },
              ThrowsMessage<UsageError>(HasSubstr("WORLD_SIZE=8; leave --ranks out")));
}

}  // namespace
}  // namespace tessera
