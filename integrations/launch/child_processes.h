#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace tessera {

/// A process group that is killed when this object or this process ends, even by SIGKILL.
class ChildProcesses {
 public:
  ChildProcesses();
  ChildProcesses(const ChildProcesses&) = delete;
  ChildProcesses& operator=(const ChildProcesses&) = delete;
  ~ChildProcesses();

  /// Starts `command`, looked up in PATH. `environment` has one "NAME=value" per variable.
  /// With a `log_path`, it reads no input and appends all its output to that file.
  pid_t spawn(const std::vector<std::string>& command, const std::vector<std::string>& environment,
              const std::string& log_path = {});
  void signal(int number) const;

 private:
  pid_t guard_ = -1;   ///< Leads the group, and kills it once `lifeline_` closes.
  int lifeline_ = -1;  ///< The writing end of a pipe that the guard reads.
};

}  // namespace tessera
