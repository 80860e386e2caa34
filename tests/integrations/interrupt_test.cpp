#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <set>

#include "tests/integrations/command.h"

namespace tessera::command_test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// A run with NVMe offload that saves after every step, in a session of its own as in a terminal.
class Interrupted : public CommandTest {
 protected:
  void SetUp() override {
    CommandTest::SetUp();
    create_directory(path("swap"));
    write("config.json", R"({"train_batch_size": 2, "zero_optimization": {"stage": 3,
        "offload_optimizer": {"device": "nvme", "nvme_path": "swap"},
        "offload_param": {"device": "nvme", "nvme_path": "swap"}}})");
    write("text.txt", std::string(500, 'a'));
  }

  static Words training(int ranks, const Words& more = {}) {
    Words words = {"train",
                   "--config=config.json",
                   "--data=text.txt",
                   "--output=out",
                   "--steps=100000000",
                   "--seq-len=8",
                   "--save-every=1",
                   "--keep-last=1",
                   "--resume",
                   "--model=gpt:layers=1,width=128,heads=2",
                   "--ranks=" + std::to_string(ranks)};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }

  /// Returns once the run has published a checkpoint of its own.
  void begin(const Words& arguments) {
    const std::string earlier = read("out/checkpoints/latest");
    session_ = start(arguments, {"--default-signal=INT", "setsid"});
    ASSERT_TRUE(eventually([&] { return read("out/checkpoints/latest") != earlier; }))
        << read("stderr");
  }

  /// Whether a checkpoint has a shard and no manifest.
  bool is_saving() const {
    std::error_code gone;
    return std::ranges::any_of(fs::directory_iterator(path("out/checkpoints")), [&](auto& each) {
      return each.is_directory(gone) && !fs::is_empty(each, gone) &&
             !exists(each.path() / "manifest.json", gone);
    });
  }

  std::vector<pid_t> processes() const {
    std::vector<pid_t> found;
    for (const auto& entry : fs::directory_iterator("/proc")) {
      const pid_t pid = std::atoi(entry.path().filename().c_str());
      if (pid > 0 && getsid(pid) == session_ && is_running(pid)) found.push_back(pid);
    }
    return found;
  }

  pid_t process_of_rank(int rank) const {
    for (const pid_t pid : processes()) {
      std::ifstream variables("/proc/" + std::to_string(pid) + "/environ");
      for (std::string each; std::getline(variables, each, '\0');) {
        if (each == "RANK=" + std::to_string(rank)) return pid;
      }
    }
    throw std::runtime_error("that rank is not running: " + read("stderr"));
  }

  /// The shared memory of the run that has a name, and so could outlive it.
  std::set<std::string> named_memory() const {
    std::set<std::string> names;
    for (const pid_t pid : processes()) {
      std::ifstream maps("/proc/" + std::to_string(pid) + "/maps");
      for (std::string line; std::getline(maps, line);) {
        EXPECT_THAT(line, ::testing::Not(HasSubstr(" /SYSV")));
        const size_t name = line.find(" /dev/shm/");
        if (name != std::string::npos) names.insert(line.substr(name + 1));
      }
    }
    return names;
  }

  /// Sends the signal while a save is in flight, and expects that the run leaves nothing behind.
  Outcome end_by(int number, pid_t target) {
    const std::set<std::string> memory = named_memory();
    EXPECT_TRUE(eventually([&] { return is_saving(); }));
    kill(target, number);
    Outcome outcome = finish();
    EXPECT_THAT(processes(), IsEmpty());
    EXPECT_TRUE(fs::is_empty(path("swap")));
    for (const std::string& name : memory) EXPECT_FALSE(fs::exists(name)) << name;
    return outcome;
  }

  pid_t session_ = 0;  ///< Also the command's process and its group.
};

TEST_F(Interrupted, ByCtrlCOrSigtermLeavesOnlyACheckpointToResumeFrom) {
  struct Case {
    int ranks;
    int number;
    bool whole_group;
  };
  bool resumes = false;
  for (const auto& [ranks, number, whole_group] :
       {Case{2, SIGINT, true}, Case{1, SIGINT, true}, Case{2, SIGINT, false},
        Case{2, SIGTERM, true}, Case{1, SIGTERM, false}}) {
    SCOPED_TRACE(std::to_string(ranks) + " ranks, signal " + std::to_string(number));
    ASSERT_NO_FATAL_FAILURE(begin(training(ranks)));
    const Outcome outcome = end_by(number, whole_group ? -session_ : session_);
    EXPECT_EQ(outcome.status, number == SIGTERM ? 0 : 128 + number) << outcome;
    EXPECT_EQ(outcome.out.find("Resuming after") != std::string::npos, resumes) << outcome;
    resumes = true;
  }
  // `latest`, and one checkpoint of one shard: what the interrupted saves began has gone.
  EXPECT_EQ(std::distance(fs::recursive_directory_iterator(path("out/checkpoints")), {}), 4);
}

// F43
TEST_F(Interrupted, ByTheDeathOfARankFailsAndNamesIt) {
  ASSERT_NO_FATAL_FAILURE(begin(training(2)));
  EXPECT_THAT(end_by(SIGKILL, process_of_rank(1)), ends_with(1, "rank 1 was ended by signal 9"));
}

// F43
TEST_F(Interrupted, ByARankThatStallsFailsAfterTheTimeOutAndNamesIt) {
  ASSERT_NO_FATAL_FAILURE(begin(training(2, {"--timeout=8"})));
  const Outcome outcome = end_by(SIGSTOP, process_of_rank(1));
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("error: "), HasSubstr("waited 8 s for rank 1")));
}

}  // namespace
}  // namespace tessera::command_test
