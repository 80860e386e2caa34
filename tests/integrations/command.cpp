#include "tests/integrations/command.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

namespace tessera::command_test {
namespace {

std::string contents_of(const std::filesystem::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return bytes.str();
}

// NOLINTNEXTLINE(readability-identifier-naming): matchers are named as in GoogleMock.
MATCHER_P2(EndsWithStatus, status, message,
           "exits with " + std::to_string(status) + " and says once: " + message) {
  const size_t first = arg.err.find(message);
  return arg.status == status && first != std::string::npos && first == arg.err.rfind(message);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  return stream << "status " << outcome.status << "\nstdout:\n"
                << outcome.out << "stderr:\n"
                << outcome.err;
}

::testing::Matcher<Outcome> ends_with(int status, const std::string& message) {
  return EndsWithStatus(status, message);
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

// An orphan stays a zombie where process 1 does not reap, as in many containers.
bool is_running(pid_t pid) {
  const std::string stat = contents_of("/proc/" + std::to_string(pid) + "/stat");
  return !stat.empty() && stat.find(") Z ") == std::string::npos;
}

void CommandTest::SetUp() {
  std::string name = ::testing::TempDir() + "tessera command XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  folder_ = name;
}

void CommandTest::TearDown() {
  if (pid_ != 0) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  std::filesystem::remove_all(folder_);
}

pid_t CommandTest::start(const Words& arguments, const Words& variables) {
  Words words = {"env", "-u", "OMP_NUM_THREADS", "-u", "RANK", "-u", "WORLD_SIZE"};
  words.insert(words.end(), variables.begin(), variables.end());
  words.emplace_back(TESSERA_COMMAND);
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder_.c_str());
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", kFlags, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr", kFlags, 0600);
  const int error = posix_spawnp(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "posix_spawnp");
  return pid_;
}

Outcome CommandTest::finish() {
  int status = 0;
  if (!eventually([&] { return waitpid(pid_, &status, WNOHANG) != 0; })) {
    throw std::runtime_error("the command does not end; it said: " + read("stderr"));
  }
  pid_ = 0;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read("stdout"),
          read("stderr")};
}

Outcome CommandTest::run(const Words& arguments, const Words& variables) {
  start(arguments, variables);
  return finish();
}

void CommandTest::write(const std::string& name, const std::string& bytes) const {
  std::ofstream(path(name), std::ios::binary) << bytes;
}

std::string CommandTest::read(const std::string& name) const { return contents_of(path(name)); }

}  // namespace tessera::command_test
