#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace tessera::testing {

/// This process's place in its launch; 0 of 1 outside a launch.
int rank();
int world_size();

/// How one rank of a scenario ended.
struct RankOutcome {
  int exit_code = -1;    ///< -1 if a signal ended it.
  int signal = 0;        ///< 0 if it exited.
  bool stopped = false;  ///< It was still running, and the harness killed it.
  std::string output;    ///< Standard output and error.
};

struct ScenarioOptions {
  int ranks = 2;
  std::chrono::milliseconds timeout = std::chrono::seconds(120);
  /// Passed to the scenario's function.
  std::string argument = {};
  /// Ranks that are not waited for, but killed once the others have ended.
  std::vector<int> stalled = {};
};

/// A function for a one-process test to run in fresh rank processes, where one rank's end does not
/// stop the others. A rank exits with 0 if the function returns, and with 1 if an expectation
/// failed or it throws; the message is in its output. Define scenarios at namespace scope:
///
///   const Scenario kRankOneDies("rank_one_dies", [](const std::string& argument) { ... });
///   TEST(World, NamesADeadPeer) { const auto outcomes = kRankOneDies.run({.ranks = 3}); ... }
class Scenario {
 public:
  using Function = std::function<void(const std::string& argument)>;

  /// `name` must be unique in the program.
  Scenario(std::string name, Function function);

  /// Returns the outcomes in rank order. The ranks meet on loopback, by torchrun's variables.
  std::vector<RankOutcome> run(const ScenarioOptions& options = {}) const;

 private:
  std::string name_;
};

/// An empty folder that is removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  /// A test's n-th call gives the same folder on every rank of a launch or scenario. It stays until
  /// all ranks have ended, since a slower one may still be reading it.
  static TemporaryFolder shared();

  const std::filesystem::path& path() const { return path_; }

  /// The environment variable that tells ranks where to make their shared folders.
  static constexpr const char* kSharedRootVariable = "TESSERA_TEST_FOLDER";

 private:
  explicit TemporaryFolder(std::filesystem::path borrowed);

  std::filesystem::path path_;
  bool owned_ = true;
};

}  // namespace tessera::testing
