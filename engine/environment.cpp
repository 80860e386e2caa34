#include "engine/environment.h"

#include <array>
#include <charconv>
#include <cstdlib>

#include "tessera/error.h"

namespace tessera {
namespace {

constexpr int kDefaultPort = 29500;
constexpr int kLastPort = 65535;
constexpr int kMostRanks = 1 << 20;

struct Launcher {
  const char* size;
  const char* rank;
  const char* local_rank;
  const char* local_size;
};

// Slurm sets SLURM_NTASKS in a batch script too, but the step's size only under srun.
constexpr std::array<Launcher, 3> kLaunchers = {{
    {"WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", nullptr},
}};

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

std::string host_of_rank_0(const Launcher& launcher, int size) {
  if (const auto named = variable("MASTER_ADDR")) return *named;
  const bool slurm = launcher.local_size == nullptr;
  if (slurm ? variable("SLURM_STEP_NUM_NODES") == "1"
            : integer_variable(launcher.local_size, 1, size) == size) {
    return "127.0.0.1";
  }
  if (const auto nodes = variable("SLURM_STEP_NODELIST"); slurm && nodes) {
    return first_slurm_node(*nodes);
  }
  throw UsageError(c10::str(launcher.size, " is ", size, " but MASTER_ADDR is not set; set it to ",
                            "the name or address of rank 0's machine"));
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return {};
  return value;
}

Launch launch_from_environment() {
  for (const Launcher& launcher : kLaunchers) {
    const std::optional<int> size = integer_variable(launcher.size, 1, kMostRanks);
    if (!size) continue;
    if (*size == 1) return {{}, integer_variable(launcher.local_rank, 0, kMostRanks)};
    const std::optional<int> rank = integer_variable(launcher.rank, 0, *size - 1);
    if (!rank) {
      throw UsageError(c10::str(launcher.size, " is set but ", launcher.rank, " is not; start the ",
                                "ranks with `tessera launch` or torchrun, or set both"));
    }
    return {{.rank = *rank,
             .size = *size,
             .host = host_of_rank_0(launcher, *size),
             .port = integer_variable("MASTER_PORT", 1, kLastPort).value_or(kDefaultPort),
             .served_by_launcher = variable("TORCHELASTIC_USE_AGENT_STORE") == "True",
             // torchrun keeps its store when it restarts the ranks.
             .prefix = variable("TORCHELASTIC_RESTART_COUNT").value_or("")},
            integer_variable(launcher.local_rank, 0, kMostRanks)};
  }
  return {};
}

}  // namespace tessera
