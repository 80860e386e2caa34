#include "engine/world/environment.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "tessera/error.h"
#include "zero/comm/sockets.h"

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
  const char* local_size = nullptr;
  const char* machines = nullptr;  ///< How many there are.
  const char* job = nullptr;       ///< A name that no other job has.
};

constexpr Launcher kTorchrun = {"WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Launcher kOpenMpi = {.size = "OMPI_COMM_WORLD_SIZE",
                               .rank = "OMPI_COMM_WORLD_RANK",
                               .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
                               .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
                               .job = "PMIX_NAMESPACE"};
// The mpirun of MPICH and of Intel MPI.
constexpr Launcher kHydra = {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Launcher kMvapich = {"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK",
                               "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"};
constexpr Launcher kHorovod = {"HOROVOD_SIZE", "HOROVOD_RANK", "HOROVOD_LOCAL_RANK",
                               "HOROVOD_LOCAL_SIZE"};
constexpr Launcher kJsrun = {"JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK",
                             "JSM_NAMESPACE_LOCAL_SIZE"};
constexpr Launcher kFlux = {.size = "FLUX_JOB_SIZE",
                            .rank = "FLUX_TASK_RANK",
                            .local_rank = "FLUX_TASK_LOCAL_ID",
                            .machines = "FLUX_JOB_NNODES",
                            .job = "FLUX_JOB_ID"};
// Any other that speaks PMI, such as Cray's mpiexec.
constexpr Launcher kPmi = {"PMI_SIZE", "PMI_RANK", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"};
// Slurm sets SLURM_NTASKS in a batch script too, but the step's size only under srun.
constexpr Launcher kSlurm = {.size = "SLURM_STEP_NUM_TASKS",
                             .rank = "SLURM_PROCID",
                             .local_rank = "SLURM_LOCALID",
                             .machines = "SLURM_STEP_NUM_NODES"};

/// Each may run inside those after it, and torchrun inside all.
constexpr std::array kOuterLaunchers = {&kOpenMpi, &kHydra, &kMvapich, &kHorovod,
                                        &kJsrun,   &kFlux,  &kPmi,     &kSlurm};

/// Of launchers that number their processes, and do not say how many there are.
constexpr std::array kBareRanks = {"PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "MP_CHILD"};
constexpr std::array kBareCounts = {"PALS_LOCAL_SIZE", "MP_PROCS"};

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

bool is_present(const Launcher* launcher) {
  if (!variable(launcher->size)) return false;
  if (launcher == &kHydra) return variable(kHydra.local_rank).has_value();
  // srun --mpi=pmi2 repeats its own numbers there.
  return launcher != &kPmi || variable(kPmi.size) != variable(kSlurm.size) ||
         variable(kPmi.rank) != variable(kSlurm.rank);
}

/// The one that started this process, if any.
const Launcher* innermost_launcher() {
  const auto found = std::ranges::find_if(kOuterLaunchers, is_present);
  const Launcher* outer = found != kOuterLaunchers.end() ? *found : nullptr;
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

/// For a process that has found no others: throws if some variable says that there are.
void refuse_signs_of_others() {
  const auto refuse_from = [](int least, const char* name) {
    const std::optional<std::string> text = name != nullptr ? variable(name) : std::nullopt;
    if (!text || std::strtol(text->c_str(), nullptr, 10) < least) return;
    throw UsageError(
        c10::str(name, "=", *text, " says that this process is one of several, but ",
                 "nothing says of how many; set WORLD_SIZE, RANK and MASTER_ADDR, use ",
                 "World::from_broadcast, or set WORLD_SIZE=1 to run it alone"));
  };
  const auto refuse_those_of = [&](const Launcher* launcher) {
    refuse_from(1, launcher->rank);
    refuse_from(1, launcher->local_rank);
    refuse_from(2, launcher->local_size);
  };
  refuse_those_of(&kTorchrun);
  std::ranges::for_each(kOuterLaunchers, refuse_those_of);
  for (const char* name : kBareRanks) refuse_from(1, name);
  for (const char* name : kBareCounts) refuse_from(2, name);
}

bool is_on_one_machine(const Launcher& launcher, int size) {
  if (launcher.machines != nullptr) return variable(launcher.machines) == "1";
  return integer_variable(launcher.local_size, 1, kMostRanks) == size;
}

bool is_served_by(const Launcher& launcher) {
  return &launcher == &kTorchrun && variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
}

/// The machines that Slurm has given these ranks.
std::optional<std::string> slurm_nodes(const Launcher& launcher) {
  if (&launcher == &kTorchrun || &launcher == &kFlux) return {};  // They may use any of them.
  // Under mpirun, the step is that of its daemons, which leaves out mpirun's own machine.
  return variable(&launcher == &kSlurm ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST");
}

std::string host_of_rank_0(const Launcher& launcher, int rank, int size) {
  const std::optional<std::string> named = variable("MASTER_ADDR");
  if (named && (is_served_by(launcher) || zero::is_loopback(*named))) return *named;
  // Scripts export MASTER_ADDR however many machines they get, and one alone needs no network.
  if (is_on_one_machine(launcher, size)) return zero::kLoopback;
  if (named) return *named;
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
  if (launcher.job != nullptr) return variable(launcher.job).value_or("");
  const std::optional<std::string> job = variable("SLURM_JOB_ID");
  if (&launcher == &kTorchrun || !job) return "";
  if (&launcher != &kSlurm) return *job;  // It has no name of its own for a job.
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
  const int size = launcher != nullptr ? size_from(*launcher).value_or(1) : 1;
  if (launcher == nullptr || (launcher == &kSlurm && size == 1)) refuse_signs_of_others();
  if (launcher == nullptr) return {};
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
           .served_by_launcher = is_served_by(*launcher),
           .prefix = job},
          local_rank};
}

int launched_tasks() {
  const Launcher* launcher = innermost_launcher();
  if (launcher == nullptr || !variable(launcher->rank)) return 1;
  return size_from(*launcher).value_or(1);
}

int launched_rank() {
  const Launcher* launcher = innermost_launcher();
  return launcher == nullptr ? 0 : integer_variable(launcher->rank, 0, kMostRanks).value_or(0);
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
