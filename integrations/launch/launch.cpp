#include "integrations/launch/launch.h"

#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <thread>

#include "integrations/launch/local_ranks.h"
#include "integrations/launch/signal_watch.h"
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

/// The ranks of one launch.
class Job {
 public:
  Job(int ranks, const std::vector<std::string>& command) : ranks_(ranks, command) {}

  int wait() {
    while (!ranks_.running().empty() && Clock::now() < kill_at_) {
      std::this_thread::sleep_for(kPollInterval);
      if (const int number = SignalWatch::take()) on_signal(number);
      for (const auto& [rank, status] : ranks_.reap()) on_end(rank, status);
      if (!stopping_ && Clock::now() >= stop_at_) stop(SIGTERM, kStopGrace);
    }
    return clean_stop_ && ranks_.running().empty() ? 0 : result_;
  }

 private:
  void on_signal(int number) {
    if (number == SIGTSTP) {
      ranks_.suspend();
    } else {
      clean_stop_ = number == SIGTERM && result_ == 0;
      result_ = 128 + number;
      stop(number, clean_stop_ ? kSaveGrace : kStopGrace);
    }
  }

  void stop(int number, Clock::duration grace) {
    ranks_.signal(number);
    kill_at_ = std::min(kill_at_, Clock::now() + grace);
    stopping_ = true;
  }

  void on_end(int rank, int status) {
    if (status != 0 && stopping_) {
      clean_stop_ = false;
      kill_at_ = std::min(kill_at_, Clock::now() + kStopGrace);
    }
    if (status == 0 || stopping_) return;
    std::cerr << "tessera: rank " + std::to_string(rank) + " " + describe_end(status) + "\n";
    const bool refused = WIFEXITED(status) && WEXITSTATUS(status) == kExitRefused;
    result_ = std::max(result_, refused ? kExitRefused : kExitFailed);
    stop_at_ = std::min(stop_at_, Clock::now() + kFailureGrace);
  }

  SignalWatch signals_;
  LocalRanks ranks_;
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

int launch_self(int ranks, const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {std::filesystem::read_symlink("/proc/self/exe")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return launch(ranks, command);
}

}  // namespace tessera
