#include <csignal>

#include "tests/integrations/command.h"

namespace tessera::command_test {
namespace {

using ::testing::HasSubstr;
using ::testing::MatchesRegex;

class Launch : public CommandTest {
 protected:
  static Words two_shells(const std::string& script) {
    return {"launch", "--ranks", "2", "--", "sh", "-c", script};
  }

  /// Each rank runs `before`, starts a child that sleeps, and then runs `after`.
  pid_t start_sleepers(const std::string& before, const std::string& after) {
    const pid_t launcher =
        start(two_shells(before + "\nsleep 600 & echo $$ $! >new$RANK; mv new$RANK pids$RANK\n" +
                         "until [ -e pids0 ] && [ -e pids1 ]; do sleep 0.01; done\n" + after));
    EXPECT_TRUE(eventually([&] { return exists(path("pids0")) && exists(path("pids1")); }));
    return launcher;
  }

  void expect_no_sleeper_left() {
    std::istringstream pids(read("pids0") + read("pids1"));
    int count = 0;
    for (pid_t pid = 0; pids >> pid; ++count) {
      EXPECT_TRUE(eventually([&] { return !is_running(pid); })) << "process " << pid;
    }
    EXPECT_EQ(count, 4);
  }
};

TEST_F(Launch, GivesEachRankTorchrunsVariables) {
  const Outcome outcome =
      run(two_shells("echo $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT "
                     "$OMP_NUM_THREADS $TORCHELASTIC_USE_AGENT_STORE >rank$RANK"),
          {"WORLD_SIZE=7", "TORCHELASTIC_USE_AGENT_STORE=True"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(read("rank0"), MatchesRegex("0 2 2 127.0.0.1 [1-9][0-9]+ [1-9][0-9]*\n"));
  EXPECT_EQ(read("rank1"), "1" + read("rank0").substr(1));
}

TEST_F(Launch, KeepsAThreadCountThatTheUserSet) {
  EXPECT_EQ(run(two_shells("echo $OMP_NUM_THREADS"), {"OMP_NUM_THREADS=977"}).out, "977\n977\n");
}

TEST_F(Launch, PassesArgumentsAsTheyAre) {
  EXPECT_EQ(
      run({"launch", "--ranks=1", "--", "printf", "[%s]", "a b", "$HOME;", "", "--", "--help"}).out,
      "[a b][$HOME;][][--][--help]");
}

TEST_F(Launch, WaitsForTheLastRank) {
  EXPECT_EQ(run(two_shells("[ $RANK = 0 ] || { sleep 3; echo late; }")).out, "late\n");
}

TEST_F(Launch, StopsTheOthersWhenARankFailsEvenIfTheyIgnoreSigterm) {
  start_sleepers("trap '' TERM", "[ $RANK = 0 ] || exit 7; wait");
  EXPECT_THAT(finish(), ends_with(1, "rank 1 exited with status 7"));
  expect_no_sleeper_left();
}

TEST_F(Launch, LetsTheOthersReportAfterARankIsKilled) {
  const Outcome outcome = run(two_shells("[ $RANK = 1 ] || kill -KILL $$; sleep 0.1; echo mine"));
  EXPECT_THAT(outcome, ends_with(1, "rank 0 was ended by signal 9"));
  EXPECT_EQ(outcome.out, "mine\n");
}

TEST_F(Launch, PassesOnARanksRefusal) {
  EXPECT_THAT(run(two_shells("exit $((RANK + 1))")), ends_with(2, "rank 1 exited with status 2"));
}

TEST_F(Launch, FailsIfARankHadFailedBeforeSigterm) {
  const pid_t launcher = start_sleepers("trap 'exit 0' TERM", "[ $RANK = 0 ] || exit 7; wait");
  ASSERT_TRUE(eventually([&] { return !read("stderr").empty(); }));
  kill(launcher, SIGTERM);
  EXPECT_NE(finish().status, 0);
}

TEST_F(Launch, RefusesWhatItCannotRun) {
  EXPECT_THAT(run({"launch", "--ranks", "2", "--", "./absent"}), ends_with(2, "'./absent'"));
  EXPECT_THAT(run({"launch", "--ranks", "0", "--", "true"}), ends_with(2, "from 1 to 1024"));
  EXPECT_THAT(run({"launch", "--ranks", "2"}), ends_with(2, "no program"));
  EXPECT_THAT(run({"launch", "--ranks", "2", "true"}), ends_with(2, "put -- before"));
  EXPECT_THAT(run({"launch", "--", "true"}), ends_with(2, "'--ranks' is required"));
}

class SignalledLaunch : public Launch, public ::testing::WithParamInterface<int> {};

TEST_P(SignalledLaunch, TellsTheRanksIfItCanAndLeavesNoProcessBehind) {
  const int number = GetParam();
  kill(start_sleepers("trap 'echo 2; exit' INT; trap 'echo 15; exit 0' TERM", "wait"), number);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, number == SIGTERM ? 0 : 128 + number);
  const std::string line = number == SIGKILL ? "" : std::to_string(number) + "\n";
  EXPECT_EQ(outcome.out, line + line);
  expect_no_sleeper_left();
}

INSTANTIATE_TEST_SUITE_P(Signals, SignalledLaunch, ::testing::Values(SIGINT, SIGTERM, SIGKILL));

using Command = CommandTest;

TEST_F(Command, ExplainsItselfAndEachSubcommand) {
  const Outcome overview = run({"--help"});
  EXPECT_EQ(overview.status, 0);
  for (const std::string name : {"train", "check", "export", "launch"}) {
    EXPECT_THAT(overview.out, HasSubstr(name));
    const Outcome help = run({name, "--help"});
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr("Usage: tessera " + name));
  }
}

TEST_F(Command, ChecksAConfigWithoutShowingItsSecrets) {
  write("ds.json", R"({"train_batch_size": 2, "comet": {"api_key": "k3y", "project": "mine"}})");
  const Outcome outcome = run({"check", "ds.json", "--json"});
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("mine"));
  EXPECT_THAT(outcome.out + outcome.err, ::testing::Not(HasSubstr("k3y")));
}

TEST_F(Command, RefusesUnknownCommandsAndOptions) {
  EXPECT_THAT(run({}), ends_with(2, "Usage:"));
  EXPECT_THAT(run({"trian"}), ends_with(2, "no command 'trian'"));
  EXPECT_THAT(run({"train", "--step", "3"}), ends_with(2, "'--step'"));
}

}  // namespace
}  // namespace tessera::command_test
