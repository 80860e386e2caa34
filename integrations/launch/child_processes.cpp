#include "integrations/launch/child_processes.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <system_error>

#include "tessera/error.h"

namespace tessera {
namespace {

// Runs after fork in what may be a threaded process, so it makes only async-signal-safe calls.
[[noreturn]] void guard(int lifeline) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  char byte = 0;
  if (setpgid(0, 0) == 0 && read(lifeline, &byte, 1) <= 0) kill(0, SIGKILL);
  _exit(1);
}

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

ChildProcesses::ChildProcesses() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "launch: pipe");
  }
  guard_ = fork();
  if (guard_ == 0) {
    close(ends[1]);
    guard(ends[0]);
  }
  const int error = errno;
  close(ends[0]);
  lifeline_ = ends[1];
  if (guard_ < 0) {
    close(lifeline_);
    throw std::system_error(error, std::generic_category(), "launch: fork");
  }
  setpgid(guard_, guard_);  // The group must exist before the guard itself gets to run.
}

ChildProcesses::~ChildProcesses() {
  signal(SIGKILL);
  close(lifeline_);
  while (waitpid(-guard_, nullptr, 0) > 0 || errno == EINTR) continue;
}

pid_t ChildProcesses::spawn(const std::vector<std::string>& command,
                            const std::vector<std::string>& environment,
                            const std::string& log_path) {
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  posix_spawnattr_setpgroup(&attributes, guard_);

  // The group is in the terminal's background, where a read would stop it for good.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (isatty(STDIN_FILENO) != 0 || !log_path.empty()) {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  }
  if (!log_path.empty()) {
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log_path.c_str(),
                                     O_WRONLY | O_CREAT | O_APPEND, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  }

  pid_t pid = -1;
  const int error = posix_spawnp(&pid, command.front().c_str(), &actions, &attributes,
                                 c_strings(command).data(), c_strings(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) {
    throw UsageError("launch: cannot run '" + command.front() + "': " + std::strerror(error) +
                     "; give the path of an executable file, or a name in PATH");
  }
  return pid;
}

void ChildProcesses::signal(int number) const { kill(-guard_, number); }

}  // namespace tessera
