#include "integrations/launch/local_ranks.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <system_error>

#include "offload/host/limits.h"

namespace tessera {
namespace {

std::vector<std::string> rank_environment(int rank, int ranks, int port,
                                          std::map<std::string, std::string> variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (char* equals = std::strchr(*entry, '=')) {
      variables.emplace(std::string(*entry, equals), equals + 1);
    }
  }
  variables["RANK"] = variables["LOCAL_RANK"] = std::to_string(rank);
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = std::to_string(ranks);
  variables["MASTER_ADDR"] = "127.0.0.1";
  variables["MASTER_PORT"] = std::to_string(port);
  variables.emplace("NCCL_SOCKET_IFNAME", "lo");  // By itself, NCCL listens on the network.
  variables.emplace("OMP_NUM_THREADS",
                    std::to_string(std::max(1, offload::usable_cores() / ranks)));
  variables.erase("TORCHELASTIC_USE_AGENT_STORE");  // Here rank 0 hosts the store.

  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.emplace_back(name + "=").append(value);
  return entries;
}

}  // namespace

ReservedPort::ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const int on = 1;
  sockaddr_in loopback{};
  loopback.sin_family = AF_INET;
  loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t size = sizeof loopback;
  if (socket_ < 0 || setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(socket_, address, size) != 0 || getsockname(socket_, address, &size) != 0) {
    const int error = errno;
    close(socket_);
    throw std::system_error(error, std::generic_category(), "launch: no port on 127.0.0.1");
  }
  number_ = ntohs(loopback.sin_port);
}

ReservedPort::~ReservedPort() { close(socket_); }

LocalRanks::LocalRanks(int ranks, const std::vector<std::string>& command,
                       const RankOptions& options) {
  for (int rank = 0; rank < ranks; ++rank) {
    running_[rank] =
        group_.spawn(command, rank_environment(rank, ranks, port_.number(), options.variables),
                     options.log_path);
  }
}

std::map<int, int> LocalRanks::reap() {
  std::map<int, int> ended;
  for (const auto& [rank, pid] : running_) {
    int status = 0;
    if (waitpid(pid, &status, WNOHANG) != 0) ended[rank] = status;
  }
  for (const auto& entry : ended) running_.erase(entry.first);
  return ended;
}

void LocalRanks::suspend() const {
  signal(SIGTSTP);
  raise(SIGSTOP);
  signal(SIGCONT);
}

std::string describe_end(int status) {
  if (WIFEXITED(status)) return "exited with status " + std::to_string(WEXITSTATUS(status));
  return "was ended by signal " + std::to_string(WTERMSIG(status)) + " (" +
         strsignal(WTERMSIG(status)) + ")";
}

}  // namespace tessera
