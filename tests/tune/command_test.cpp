#include "tests/integrations/command.h"

#include <algorithm>
#include <csignal>
#include <sstream>

#include "tessera/config.h"

namespace tessera::command_test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

constexpr const char* kConfig =
    R"({"train_batch_size": 8, "zero_optimization": {"reduce_bucket_size": "auto"}})";

class Tune : public CommandTest {
 protected:
  void SetUp() override {
    CommandTest::SetUp();
    write("ds.json", kConfig);
    std::filesystem::create_directory(path("tmp"));
  }

  pid_t begin(const Words& options, const Words& program) {
    Words words = {"tune", "--config", "ds.json"};
    words.insert(words.end(), options.begin(), options.end());
    words.emplace_back("--");
    words.insert(words.end(), program.begin(), program.end());
    return start(words, {"TMPDIR=" + path("tmp").string()});
  }

  Outcome tune(const Words& options, const Words& program) {
    begin(options, program);
    return finish();
  }

  void expect_nothing_left() {
    std::istringstream pids(read("pids"));
    for (pid_t pid = 0; pids >> pid;) EXPECT_FALSE(is_running(pid));
    EXPECT_TRUE(std::filesystem::is_empty(path("tmp")));
    EXPECT_EQ(read("ds.json"), kConfig);
  }

  int tuned_stage() const {
    return Config::from_file(path("ds.tuned.json")).get("zero_optimization.stage", 0);
  }
};

Words pretending(Words fates) {
  fates.insert(fates.begin(), {PRETEND_TRAINER, "ds.json"});
  return fates;
}

TEST_F(Tune, SurvivesTrialsThatSwellCrashAndRunOutOfMemory) {
  const Outcome outcome = tune({"--ranks=2", "--host-memory=100MiB"},
                               pretending({"swell", "crash", "exhaust", "train"}));
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out,
              AllOf(ContainsRegex("MiB\n +2.000 +3 "), HasSubstr("over the host budget (as given)"),
                    HasSubstr("rank 1 exited with status 3"), HasSubstr("out of memory")));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("a bug"), HasSubstr("the micro-batch stays as given")));
  EXPECT_EQ(tuned_stage(), 3);
  expect_nothing_left();
}

TEST_F(Tune, EndsATrialThatHangsAndWritesNothingIfNoneRan) {
  const Outcome outcome = tune({"--ranks=1", "--timeout=2"}, pretending({"hang"}));
  EXPECT_THAT(outcome, ends_with(1, "no progress in 2 s"));
  EXPECT_FALSE(std::filesystem::exists(path("ds.tuned.json")));
  expect_nothing_left();
}

TEST_F(Tune, TakesAnotherEnginesUpdatesForNoProgress) {
  const Outcome outcome = tune({"--ranks=1", "--timeout=2", "--engine=1"}, pretending({"plod"}));
  EXPECT_THAT(outcome.err, HasSubstr("no progress in 2 s"));
  expect_nothing_left();
}

TEST_F(Tune, TunesTheFirstEngineThatTrainsOrTheOneItIsGiven) {
  // The first engine is fastest at stage 3. The second is at stage 1, as stage 0 fails.
  const auto two_engines = [](const std::string& first, const Words& fates) {
    Words words = pretending(fates);
    words.insert(words.begin(), {"env", "FIRST_ENGINE=" + first});
    return words;
  };
  const Words fates = {"crash", "train", "train", "train"};
  EXPECT_THAT(tune({"--ranks=2"}, two_engines("trained", Words(4, "train"))),
              ends_with(0, "tuning 500 parameters"));
  EXPECT_EQ(tuned_stage(), 3);
  EXPECT_THAT(tune({"--ranks=2", "--engine=1"}, two_engines("trained", fates)),
              ends_with(0, "engine 1 was tuned"));
  EXPECT_EQ(tuned_stage(), 1);
  EXPECT_THAT(tune({"--ranks=2"}, two_engines("frozen", fates)),
              ends_with(0, "engine 1 was tuned"));
  EXPECT_THAT(tune({"--ranks=1", "--engine=2"}, two_engines("trained", {"twice"})),
              ends_with(2, "give --engine a number below 2"));
  expect_nothing_left();
}

TEST_F(Tune, CtrlCEndsTheTrialAndShowsWhatIsKnown) {
  const pid_t tuner = begin({"--ranks=2"}, pretending({"train", "hang"}));
  ASSERT_TRUE(eventually([&] { return std::ranges::count(read("pids"), '\n') == 4; }));
  kill(tuner, SIGINT);
  const Outcome outcome = finish();
  EXPECT_THAT(outcome, ends_with(128 + SIGINT, "interrupted"));
  EXPECT_THAT(outcome.out, HasSubstr("8.000"));
  expect_nothing_left();
}

TEST_F(Tune, MakesDoWithTwoUpdatesAndReplacesTheInputOnlyIfAsked) {
  ASSERT_EQ(tune({"--ranks=1", "--output=ds.json"}, pretending({"twice"})).status, 0);
  EXPECT_EQ(read("ds.json"), Config::from_string(kConfig).to_json() + '\n');
}

TEST_F(Tune, KeepsTheConfigAsPrivateAsItWasAndSetsAnEarlierResultAside) {
  using std::filesystem::perms;
  constexpr perms kPrivate = perms::owner_read | perms::owner_write;
  write("ds.json", Config::from_string(kConfig).set("comet.api_key", "k3y").to_json());
  permissions(path("ds.json"), kPrivate);
  const auto expect_private = [&](const Words& options, const std::string& result) {
    const Outcome outcome = tune(options, pretending({"twice"}));
    ASSERT_EQ(outcome.status, 0) << outcome;
    EXPECT_THAT(outcome.out + outcome.err, testing::Not(HasSubstr("k3y")));
    EXPECT_THAT(read(result), HasSubstr("k3y"));
    EXPECT_EQ(status(path(result)).permissions(), kPrivate);
  };
  expect_private({"--ranks=1"}, "ds.tuned.json");
  write("ds.tuned.json", "edited by hand");
  permissions(path("ds.tuned.json"), perms::others_read, std::filesystem::perm_options::add);
  expect_private({"--ranks=1"}, "ds.tuned.json");
  EXPECT_EQ(read("ds.tuned.earlier1.json"), "edited by hand");
  expect_private({"--ranks=1", "--output=ds.json"}, "ds.json");
}

TEST_F(Tune, RefusesWhatItCannotTune) {
  EXPECT_THAT(tune({"--ranks=1"}, pretending({"once"})), ends_with(2, "ended after one update"));
  EXPECT_THAT(tune({"--ranks=1"}, {"true"}), ends_with(2, "without calling Engine::initialize"));
  EXPECT_THAT(tune({"--ranks=1"}, {"sh", "-c", "echo no data; exit 2"}), ends_with(2, "no data"));
  EXPECT_THAT(tune({"--ranks=2"}, {TESSERA_COMMAND, "launch"}),
              ends_with(2, "without its launcher"));
  EXPECT_THAT(tune({"--ranks=1", "--output=no/x.json"}, {"true"}), ends_with(2, "--output"));
  EXPECT_THAT(tune({"--ranks=1", "--device-memory=1G"}, pretending({"train"})),
              ends_with(2, "computes on the CPU"));
  expect_nothing_left();
}

TEST_F(Tune, TunesTheTrainCommandWithoutTouchingItsOutput) {
  write("text.txt", std::string(4000, 'a'));
  write(
      "ds.json",
      R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "csv_monitor": {"enabled": true}})");
  const Words train = {TESSERA_COMMAND,    "train",
                       "--config=ds.json", "--data=text.txt",
                       "--output=run",     "--ranks=2",
                       "--steps=9",        "--save-every=1",
                       "--seq-len=8",      "--model=gpt:layers=1,width=16,heads=2"};
  const Outcome outcome = tune({"--ranks=2", "--max-trials=5", "--updates=2"}, train);
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, ContainsRegex("trial 5: stage ., micro-batch 4: [0-9.]+ samples/s"));
  for (const char* name : {"run/checkpoints", "run/metrics.jsonl", "DeepSpeedJobName"}) {
    EXPECT_FALSE(std::filesystem::exists(path(name))) << name;
  }
  Words tuned(train.begin() + 1, train.end());
  tuned[1] = "--config=ds.tuned.json";
  EXPECT_EQ(run(tuned).status, 0);
}

}  // namespace
}  // namespace tessera::command_test
