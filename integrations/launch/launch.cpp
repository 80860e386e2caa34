#include "integrations/launch/launch.h"

#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <map>
#include <system_error>
#include <thread>

#include "integrations/launch/process_group.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

/// After a failure, the time in which the other ranks may notice it and print their own errors.
constexpr auto kFailureGrace = std::chrono::seconds(2);
/// The time between asking the ranks to stop and killing them.
constexpr auto kStopGrace = std::chrono::seconds(3);
/// The same after a first SIGTERM from outside, on which a rank may be saving a checkpoint.
constexpr auto kSaveGrace = std::chrono::minutes(10);
constexpr auto kPollInterval = std::chrono::milliseconds(10);

/// A loopback port that is bound but not listening: the kernel gives it to nobody else, and rank 0
/// can still bind it with SO_REUSEADDR.
class ReservedPort {
 public:
  ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    address_.sin_family = AF_INET;
    address_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* address = reinterpret_cast<sockaddr*>(&address_);
    socklen_t size = sizeof address_;
    if (socket_ < 0 || setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(socket_, address, size) != 0 || getsockname(socket_, address, &size) != 0) {
      const int error = errno;
      close(socket_);
      throw std::system_error(error, std::generic_category(), "launch: no port on 127.0.0.1");
    }
  }
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort() { close(socket_); }

  int number() const { return ntohs(address_.sin_port); }

 private:
  int socket_;
  sockaddr_in address_{};
};

/// Records the signals that are meant for the ranks, for as long as it lives.
class SignalWatch {
 public:
  SignalWatch() {
    struct sigaction record = {};
    record.sa_handler = [](int number) { pending() = number; };
    record.sa_flags = SA_RESTART;
    for (int number : {SIGINT, SIGTERM, SIGTSTP}) sigaction(number, &record, &previous_[number]);
    // A parent that ignores SIGCHLD passes that on, and exit statuses would then be lost.
    record.sa_handler = SIG_DFL;
    sigaction(SIGCHLD, &record, &previous_[SIGCHLD]);
  }
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch() {
    for (const auto& [number, action] : previous_) sigaction(number, &action, nullptr);
  }

  /// The signal that came since the last call, or 0.
  static int take() { return pending().exchange(0); }

 private:
  static std::atomic<int>& pending() {
    static std::atomic<int> number = 0;
    return number;
  }

  std::map<int, struct sigaction> previous_;
};

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

std::vector<std::string> rank_environment(int rank, int ranks, int port) {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (char* equals = std::strchr(*entry, '=')) {
      variables.emplace(std::string(*entry, equals), equals + 1);
    }
  }
  variables["RANK"] = variables["LOCAL_RANK"] = std::to_string(rank);
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = std::to_string(ranks);
  variables["MASTER_ADDR"] = "127.0.0.1";
  variables["MASTER_PORT"] = std::to_string(port);
  variables.emplace("OMP_NUM_THREADS", std::to_string(std::max(1, usable_cores() / ranks)));
  variables.erase("TORCHELASTIC_USE_AGENT_STORE");  // Here rank 0 hosts the store.

  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.emplace_back(name + "=").append(value);
  return entries;
}

std::string describe_end(int status) {
  if (WIFEXITED(status)) return "exited with status " + std::to_string(WEXITSTATUS(status));
  return "was ended by signal " + std::to_string(WTERMSIG(status)) + " (" +
         strsignal(WTERMSIG(status)) + ")";
}

/// The ranks of one launch.
class Job {
 public:
  Job(int ranks, const std::vector<std::string>& command) {
    for (int rank = 0; rank < ranks; ++rank) {
      running_[rank] = group_.spawn(command, rank_environment(rank, ranks, port_.number()));
    }
  }

  int wait() {
    while (!running_.empty() && Clock::now() < kill_at_) {
      std::this_thread::sleep_for(kPollInterval);
      if (const int number = SignalWatch::take()) on_signal(number);
      std::erase_if(running_, [this](const auto& rank) { return reap(rank.first, rank.second); });
      if (!stopping_ && Clock::now() >= stop_at_) stop(SIGTERM, kStopGrace);
    }
    return clean_stop_ && running_.empty() ? 0 : result_;
  }

 private:
  void on_signal(int number) {
    if (number == SIGTSTP) {  // Ctrl-Z suspends the ranks with the launcher.
      group_.signal(SIGTSTP);
      raise(SIGSTOP);
      group_.signal(SIGCONT);
    } else {
      result_ = 128 + number;
      clean_stop_ = number == SIGTERM && !stopping_;
      stop(number, clean_stop_ ? kSaveGrace : kStopGrace);
    }
  }

  void stop(int number, Clock::duration grace) {
    group_.signal(number);
    kill_at_ = std::min(kill_at_, Clock::now() + grace);
    stopping_ = true;
  }

  /// Whether the rank has ended.
  bool reap(int rank, pid_t pid) {
    int status = 0;
    if (waitpid(pid, &status, WNOHANG) == 0) return false;
    if (status != 0 && stopping_) {
      clean_stop_ = false;
      kill_at_ = std::min(kill_at_, Clock::now() + kStopGrace);
    }
    if (status == 0 || stopping_) return true;
    std::cerr << "tessera: rank " + std::to_string(rank) + " " + describe_end(status) + "\n";
    const bool refused = WIFEXITED(status) && WEXITSTATUS(status) == kExitRefused;
    result_ = std::max(result_, refused ? kExitRefused : kExitFailed);
    stop_at_ = std::min(stop_at_, Clock::now() + kFailureGrace);
    return true;
  }

  ProcessGroup group_;
  ReservedPort port_;
  SignalWatch signals_;
  std::map<int, pid_t> running_;
  int result_ = 0;
  bool stopping_ = false;
  bool clean_stop_ = false;  ///< After SIGTERM, every rank that has ended has ended well.
  Clock::time_point stop_at_ = Clock::time_point::max();
  Clock::time_point kill_at_ = Clock::time_point::max();
};

}  // namespace

int launch(int ranks, const std::vector<std::string>& command) {
  if (ranks < 1 || ranks > kMaxLocalRanks) {
    throw UsageError("launch: cannot run " + std::to_string(ranks) + " ranks; choose from 1 to " +
                     std::to_string(kMaxLocalRanks));
  }
  if (command.empty()) throw UsageError("launch: no program given; name one after --");
  return Job(ranks, command).wait();
}

}  // namespace tessera
