#include "engine/environment.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "tessera/error.h"

namespace tessera {
namespace {

constexpr int kDefaultPort = 29500;
constexpr int kLastPort = 65535;
constexpr int kMostRanks = 1 << 20;
/// The ports of jobs that name none. They lie below those that the system hands out by itself.
constexpr int kFirstJobPort = 20000;
constexpr int kJobPorts = 9473;  // A prime.

/// The names of a launcher's variables.
struct Launcher {
  const char* size;
  const char* rank;
  const char* local_rank;
};

constexpr Launcher kTorchrun = {"WORLD_SIZE", "RANK", "LOCAL_RANK"};
constexpr Launcher kOpenMpi = {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                               "OMPI_COMM_WORLD_LOCAL_RANK"};
// The mpirun of MPICH and of Intel MPI.
constexpr Launcher kHydra = {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"};
// Slurm sets SLURM_NTASKS in a batch script too, but the step's size only under srun.
constexpr Launcher kSlurm = {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"};

std::optional<int> integer_variable(const char* name, int least, int most) {
  const std::optional<std::string> text = variable(name);
  if (!text) return {};
  int value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error != std::errc() || stop != end || value < least || value > most) {
    throw UsageError(c10::str("the environment variable ", name, " is \"", *text,
                              "\"; set it to a whole number from ", least, " to ", most));
  }
  return value;
}

/// The first machine of a list such as "node[03-05,9],gpu1".
std::string first_slurm_node(const std::string& list) {
  std::string name;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size() - 1);
  }
  return name;
}

std::optional<int> size_from(const Launcher& launcher) {
  return integer_variable(launcher.size, 1, kMostRanks);
}

/// The one that started this process, if any. Each may run inside those after it.
const Launcher* innermost_launcher() {
  // srun --mpi=pmi2 sets PMI_SIZE too, but not Hydra's local rank.
  const bool is_hydra = variable(kHydra.size) && variable(kHydra.local_rank);
  const Launcher* outer = variable(kOpenMpi.size) ? &kOpenMpi
                          : is_hydra              ? &kHydra
                          : variable(kSlurm.size) ? &kSlurm
                                                  : nullptr;
  if (!size_from(kTorchrun)) return outer;
  // Batch scripts that were written for PyTorch export WORLD_SIZE, and leave the rank to srun.
  const bool echoes =
      outer && !variable(kTorchrun.rank) && size_from(*outer) == size_from(kTorchrun);
  return echoes ? outer : &kTorchrun;
}

/// There each rank would train alone, or take the step of Hydra's proxies for its own.
void refuse_hydra_without_size(const Launcher* launcher) {
  const std::optional<std::string> id = variable("PMI_ID");
  if ((launcher != nullptr && launcher != &kSlurm) || !id || !variable(kHydra.local_rank)) return;
  if (launcher == nullptr && id == "0" && variable("MPI_LOCALNRANKS") == "1") return;
  throw UsageError(
      "mpiexec -pmi-port does not tell a process how many ranks there are; leave that flag out, "
      "set WORLD_SIZE and RANK, or use World::from_broadcast");
}

bool is_on_one_machine(const Launcher& launcher, int size) {
  if (&launcher == &kSlurm) return variable("SLURM_STEP_NUM_NODES") == "1";
  const char* name = &launcher == &kOpenMpi ? "OMPI_COMM_WORLD_LOCAL_SIZE"
                     : &launcher == &kHydra ? "MPI_LOCALNRANKS"
                                            : "LOCAL_WORLD_SIZE";
  return integer_variable(name, 1, size) == size;
}

/// The machines that Slurm has given these ranks.
std::optional<std::string> slurm_nodes(const Launcher& launcher) {
  if (&launcher == &kTorchrun) return {};
  // Under mpirun, the step is that of its daemons, which leaves out mpirun's own machine.
  return variable(&launcher == &kSlurm ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST");
}

std::string host_of_rank_0(const Launcher& launcher, int rank, int size) {
  if (const auto named = variable("MASTER_ADDR")) return *named;
  if (is_on_one_machine(launcher, size)) return "127.0.0.1";
  const char* remedy = &launcher == &kOpenMpi
                           ? "pass mpirun -x MASTER_ADDR=<the name or address of rank 0's machine>"
                           : "set it to the name or address of rank 0's machine";
  const std::optional<std::string> nodes = slurm_nodes(launcher);
  if (!nodes) {
    throw UsageError(
        c10::str(launcher.size, " is ", size, " but MASTER_ADDR is not set; ", remedy));
  }
  std::string first = first_slurm_node(*nodes);
  if (const std::string own = variable("SLURMD_NODENAME").value_or(first);
      rank == 0 && own != first) {
    throw UsageError(c10::str("MASTER_ADDR is not set, so the others look for rank 0 on ", first,
                              ", but it runs on ", own, "; ", remedy));
  }
  return first;
}

/// Tells these ranks from those of another job on the same machine. torchrun needs no such name.
std::string job_name(const Launcher& launcher) {
  if (&launcher == &kOpenMpi) return variable("PMIX_NAMESPACE").value_or("");
  const std::optional<std::string> job = variable("SLURM_JOB_ID");
  if (&launcher == &kTorchrun || !job) return "";
  if (&launcher == &kHydra) return *job;  // It has no name of its own for a job.
  return *job + "." + variable("SLURM_STEP_ID").value_or("");
}

int port_for(const std::string& job) {
  if (const auto named = integer_variable("MASTER_PORT", 1, kLastPort)) return *named;
  if (job.empty()) return kDefaultPort;
  int hash = 0;
  for (const char letter : job)
    hash = (hash * 257 + static_cast<unsigned char>(letter)) % kJobPorts;
  return kFirstJobPort + hash;
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return {};
  return value;
}

Launch launch_from_environment() {
  const Launcher* launcher = innermost_launcher();
  refuse_hydra_without_size(launcher);
  if (launcher == nullptr) return {};
  const int size = size_from(*launcher).value_or(1);
  const std::optional<int> local_rank = integer_variable(launcher->local_rank, 0, kMostRanks);
  if (size == 1) return {{}, local_rank};
  const std::optional<int> rank = integer_variable(launcher->rank, 0, size - 1);
  if (!rank) {
    throw UsageError(c10::str(launcher->size, " is set but ", launcher->rank, " is not; start the ",
                              "ranks with `tessera launch` or torchrun, or set both"));
  }
  const std::string job = job_name(*launcher);
  return {{.rank = *rank,
           .size = size,
           .host = host_of_rank_0(*launcher, *rank, size),
           .port = port_for(job),
           .served_by_launcher =
               launcher == &kTorchrun && variable("TORCHELASTIC_USE_AGENT_STORE") == "True",
           .prefix = job},
          local_rank};
}

int launched_tasks() {
  const Launcher* launcher = innermost_launcher();
  if (launcher == nullptr || !variable(launcher->rank)) return 1;
  return size_from(*launcher).value_or(1);
}

bool is_launched_as_one_of(int ranks) {
  const Launcher* launcher = innermost_launcher();
  if (launcher == nullptr || !variable(launcher->rank)) return false;
  const int size = size_from(*launcher).value_or(1);
  // A shell from srun --pty looks like the first task, and no others will come.
  if (launcher == &kSlurm && variable("SLURM_PTY_PORT")) return false;
  if (size == ranks) return true;
  // Tasks of srun or mpirun may each be a run of their own, as in a sweep.
  if (launcher != &kTorchrun) return false;
  throw UsageError(c10::str("--ranks is ", ranks, ", but a launcher has set ", launcher->size, "=",
                            size, "; leave --ranks out"));
}

}  // namespace tessera
