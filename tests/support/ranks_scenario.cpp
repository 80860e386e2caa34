#include <ATen/Parallel.h>
#include <arpa/inet.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "tests/support/ranks.h"

namespace tessera::testing {
namespace {

constexpr const char* kScenarioVariable = "TESSERA_TEST_SCENARIO";
constexpr const char* kArgumentVariable = "TESSERA_TEST_ARGUMENT";

using Variables = std::map<std::string, std::string>;

std::map<std::string, Scenario::Function>& scenarios() {
  static std::map<std::string, Scenario::Function> instance;
  return instance;
}

// A scenario's rank is this same program. It turns off here, before the first test, under any main.
class ScenarioEntry final : public ::testing::Environment {
  void SetUp() override {
    const char* name = std::getenv(kScenarioVariable);
    if (name == nullptr) return;
    std::setvbuf(stdout, nullptr, _IONBF, 0);  // A killed rank flushes nothing.
    at::set_num_threads(1);
    try {
      scenarios().at(name)(std::getenv(kArgumentVariable));
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank() << " threw: " << error.what();
    }
    std::exit(::testing::UnitTest::GetInstance()->Failed() ? 1 : 0);
  }
};

[[maybe_unused]] const auto* const kEntry = ::testing::AddGlobalTestEnvironment(new ScenarioEntry);

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

int free_loopback_port() {
  const int probe = checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  checked(bind(probe, reinterpret_cast<sockaddr*>(&address), size), "bind");
  checked(getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  close(probe);
  return ntohs(address.sin_port);
}

// `variables` over this process's own, less those that steer GoogleTest or name another launch.
std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.emplace_back(name + "=").append(value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("GTEST_") || text.starts_with("TORCHELASTIC_")) continue;
    if (!variables.contains(std::string(text.substr(0, text.find('=')))))
      entries.emplace_back(text);
  }
  return entries;
}

class RankProcess {
 public:
  RankProcess(const Variables& variables, std::filesystem::path log) : log_(std::move(log)) {
    std::vector<std::string> entries = environment_with(variables);
    std::vector<char*> environment(entries.size() + 1, nullptr);
    std::transform(entries.begin(), entries.end(), environment.begin(),
                   [](std::string& entry) { return entry.data(); });
    const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
    const int output = checked(open(log_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), "open");
    pid_ = checked(fork(), "fork");
    if (pid_ == 0) {
      const rlimit no_core{};
      setrlimit(RLIMIT_CORE, &no_core);
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(output, STDOUT_FILENO);
      dup2(output, STDERR_FILENO);
      execle(program.c_str(), program.c_str(), "--gtest_brief=1", nullptr, environment.data());
      _exit(127);
    }
    close(output);
  }

  bool running() {
    if (!ended_) ended_ = waitpid(pid_, &status_, WNOHANG) == pid_;
    return !ended_;
  }

  // Keeps a hung rank from noticing that its peers are being killed, and ending by itself.
  void freeze() {
    if (running()) kill(pid_, SIGSTOP);
  }

  RankOutcome finish() {
    const bool stopped = running();
    if (stopped) {
      kill(pid_, SIGKILL);
      waitpid(pid_, &status_, 0);
    }
    std::ifstream log(log_);
    return {.exit_code = WIFEXITED(status_) ? WEXITSTATUS(status_) : -1,
            .signal = WIFSIGNALED(status_) ? WTERMSIG(status_) : 0,
            .stopped = stopped,
            .output = std::string(std::istreambuf_iterator<char>(log), {})};
  }

 private:
  std::filesystem::path log_;
  pid_t pid_ = 0;
  int status_ = 0;
  bool ended_ = false;
};

}  // namespace

Scenario::Scenario(std::string name, Function function) : name_(std::move(name)) {
  if (!scenarios().emplace(name_, std::move(function)).second) {
    throw std::logic_error("two scenarios are named " + name_);
  }
}

std::vector<RankOutcome> Scenario::run(const ScenarioOptions& options) const {
  const TemporaryFolder folder;
  Variables variables = {{kScenarioVariable, name_},
                         {kArgumentVariable, options.argument},
                         {TemporaryFolder::kSharedRootVariable, folder.path()},
                         {"MASTER_ADDR", "127.0.0.1"},
                         {"MASTER_PORT", std::to_string(free_loopback_port())},
                         {"GLOO_SOCKET_IFNAME", "lo"},
                         {"OMP_NUM_THREADS", "1"}};
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = std::to_string(options.ranks);
  std::vector<RankProcess> processes;
  for (int i = 0; i < options.ranks; ++i) {
    variables["RANK"] = variables["LOCAL_RANK"] = std::to_string(i);
    processes.emplace_back(variables, folder.path() / (std::to_string(i) + ".log"));
  }

  const auto deadline = std::chrono::steady_clock::now() + options.timeout;
  for (int i = 0; i < options.ranks; ++i) {
    if (std::count(options.stalled.begin(), options.stalled.end(), i) != 0) continue;
    while (processes[i].running() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
  for (RankProcess& process : processes) process.freeze();
  std::vector<RankOutcome> outcomes;
  outcomes.reserve(processes.size());
  for (RankProcess& process : processes) outcomes.push_back(process.finish());
  return outcomes;
}

}  // namespace tessera::testing
