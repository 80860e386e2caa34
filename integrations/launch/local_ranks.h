#pragma once

#include <map>
#include <string>
#include <vector>

#include "integrations/launch/child_processes.h"

namespace tessera {

/// A loopback port that is bound but not listening: the kernel gives it to nobody else, and rank 0
/// can still bind it with SO_REUSEADDR.
class ReservedPort {
 public:
  ReservedPort();
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort();

  int number() const { return number_; }

 private:
  int socket_;
  int number_ = 0;
};

struct RankOptions {
  std::map<std::string, std::string> variables = {};  ///< Added to the environment.
  std::string log_path = {};                          ///< See `ChildProcesses::spawn`.
};

/// Copies of a program with torchrun's variables. They are killed when this object ends.
class LocalRanks {
 public:
  /// Throws `UsageError` if the command cannot be started.
  LocalRanks(int ranks, const std::vector<std::string>& command, const RankOptions& options = {});

  /// By rank, those that `reap` has not returned yet.
  const std::map<int, pid_t>& running() const { return running_; }
  /// By rank, the wait status of those that have ended since the last call. It does not block.
  std::map<int, int> reap();
  void signal(int number) const { group_.signal(number); }
  /// For Ctrl-Z: stops the ranks and this process, and returns once that is continued.
  void suspend() const;

 private:
  ChildProcesses group_;
  ReservedPort port_;
  std::map<int, pid_t> running_;
};

/// A wait status in words, such as "exited with status 1".
std::string describe_end(int status);

}  // namespace tessera
