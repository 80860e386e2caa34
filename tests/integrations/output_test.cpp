// What `tessera train` leaves in its output folder, of its own and of other runs.

#include "tests/integrations/train.h"

namespace tessera::command_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

using Output = Train;

TEST_F(Output, AlwaysHoldsTheResultWhichADeterministicResumeRepeatsToTheBit) {
  const auto weights_after = [&](const std::string& output, const std::string& steps) {
    const Outcome outcome =
        run_with({"--resume", "--deterministic"}, {{"output", output}, {"steps", steps}});
    EXPECT_THAT(outcome.out, HasSubstr("Checkpoints: " + output + "/checkpoints")) << outcome;
    EXPECT_EQ(run({"export", output + "/checkpoints", "w.safetensors"}).status, 0);
    return read("w.safetensors");
  };
  const std::string unbroken = weights_after("unbroken", "4");
  EXPECT_FALSE(weights_after("out", "2") == unbroken);
  EXPECT_TRUE(weights_after("out", "4") == unbroken);
  EXPECT_TRUE(nlohmann::json::parse(read("out/arguments.json")).at("deterministic").get<bool>());
  EXPECT_THAT(run_with({}), ends_with(2, "add --resume"));
}

TEST_F(Output, HoldsACheckpointIfTheExportFails) {
  create_directory(path("out"));
  write("out/model", "a file in the folder's way");
  const Outcome failed = run_with({"--export"}, {{"ranks", "2"}});
  EXPECT_THAT(failed, ends_with(1, "the result is in out/checkpoints/global_step5"));
  remove(path("out/model"));
  EXPECT_THAT(run_with({"--export", "--resume"}).out, HasSubstr("Resuming after step 5"));
  EXPECT_TRUE(exists(path("out/model/model.safetensors")));
}

TEST_F(Output, KeepsTheLogsOfARunThatLeftNoCheckpoint) {
  create_directory(path("out"));
  const Words names = {"metrics.jsonl", "eval.jsonl", "resolved_config.json", "arguments.json"};
  for (const std::string earlier : {"earlier1", "earlier2"}) {
    const auto text_of = [&](const std::string& name) {
      return nlohmann::json{{"step", 1}, {"of", earlier + name}}.dump() + "\n";
    };
    for (const std::string& name : names) write("out/" + name, text_of(name));
    EXPECT_THAT(run_with(earlier == "earlier1" ? Words{"--resume"} : Words{}, {{"steps", "2"}}),
                ends_with(0, "are now in out/" + earlier));
    for (const std::string& name : names) {
      EXPECT_EQ(read(std::filesystem::path("out") / earlier / name), text_of(name));
    }
    EXPECT_THAT(column("step"), ElementsAre(1, 2));
    remove_all(path("out/checkpoints"));
  }
}

TEST_F(Output, KeepsTheLinesThatAResumedRunWritesAnew) {
  train({{"steps", "3"}, {"save-every", "2"}});
  const std::string first = read("out/metrics.jsonl");
  write("out/checkpoints/latest", "global_step2");
  EXPECT_THAT(run_with({"--resume"}, {{"steps", "4"}}, {"optimizer.params.lr=0.002"}),
              ends_with(0, "the steps after 2 are now in out/earlier1"));
  EXPECT_THAT(column("lr"), ElementsAre(0.001, 0.001, 0.002, 0.002));
  EXPECT_EQ(read("out/earlier1/metrics.jsonl"), first.substr(first.find(R"({"step":3)")));
  EXPECT_THAT(read("out/resolved_config.json"), HasSubstr("0.002"));
}

TEST_F(Output, KeepsAnotherRunsModelFromARunThatResumesAndExports) {
  ASSERT_EQ(run_with({"--export"}).status, 0);
  const std::string others = read("out/model/model.safetensors");
  ASSERT_EQ(run_with({}, {{"steps", "1"}}).status, 0);
  EXPECT_THAT(run_with({"--resume", "--export"}), ends_with(2, "is not the one to resume"));
  EXPECT_TRUE(read("out/model/model.safetensors") == others);
}

TEST_F(Output, IsRefusedWhileAnotherRunTrainsIntoIt) {
  // The first run is paused while the second tries, and is then killed, which frees the folder.
  Words words = arguments({{"steps", "100000000"}});
  words.insert(words.begin(), {"launch", "--ranks", "1", "--", "sh", "-c", R"(
      "$0" "$@" & first=$!
      until [ -s out/metrics.jsonl ]; do kill -0 $first || exit 9; sleep 0.05; done
      kill -STOP $first
      cp out/metrics.jsonl before
      "$0" "$@" --resume; status=$?
      cmp before out/metrics.jsonl || status=8
      kill -KILL $first; wait $first
      exit $status)",
                               TESSERA_COMMAND});
  EXPECT_THAT(run(words), ends_with(2, "another run is training into out"));
  EXPECT_EQ(run_with({"--resume"}, {{"steps", "1"}}).status, 0);
}

TEST_F(Output, IsRefusedAtTheStartIfTheRanksDoNotShareIt) {
  Words words = arguments({{"config", "../config.json"}, {"data", "../text.txt"}});
  words.insert(words.begin(),
               {"launch", "--ranks", "2", "--", "sh", "-c",
                R"(mkdir host$RANK && cd host$RANK && exec "$0" "$@")", TESSERA_COMMAND});
  const Outcome outcome = run(words);
  EXPECT_EQ(outcome.status, 2) << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("share"));
  EXPECT_THAT(outcome.out, Not(HasSubstr("Training")));
}

TEST_F(Output, ShowsNoSecretAndNoPrivateConfig) {
  using std::filesystem::perms;
  write("config.json", R"({"train_batch_size": 2, "comet": {"api_key": "k3y-of-mine"}})");
  permissions(path("config.json"), perms::owner_read | perms::owner_write);
  const Outcome outcome = train({{"steps", "1"}});
  EXPECT_THAT(outcome.out + outcome.err, Not(HasSubstr("k3y-of-mine")));
  EXPECT_TRUE(exists(path("out/checkpoints/latest")));
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path("out"))) {
    if (!entry.is_regular_file()) continue;
    EXPECT_EQ(read(entry.path()).find("k3y-of-mine"), std::string::npos) << entry.path();
  }
  EXPECT_EQ(status(path("out/resolved_config.json")).permissions(),
            perms::owner_read | perms::owner_write);
}

}  // namespace
}  // namespace tessera::command_test
