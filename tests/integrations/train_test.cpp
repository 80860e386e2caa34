#include <sys/wait.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tests/integrations/train.h"
#include "tests/models/token_bytes.h"

namespace tessera::command_test {
namespace {

using nlohmann::ordered_json;
using ::testing::ContainsRegex;
using ::testing::DoubleEq;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pointwise;

TEST_F(Train, WritesOneLineOfMetricsPerStep) {
  train({{"ranks", "2"}},
        {"gradient_clipping=1e-3", "gradient_accumulation_steps=2", "scheduler.type=StepLR",
         "scheduler.params.step_size=2", "scheduler.params.gamma=0.5"});
  const ordered_json first = metrics().at(0);
  Words keys;
  for (const auto& item : first.items()) keys.push_back(item.key());
  EXPECT_THAT(keys,
              ElementsAre("step", "loss", "lr", "grad_norm", "step_seconds", "peak_rss_bytes"));
  EXPECT_THAT(column("step"), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_NEAR(column("loss").at(0), std::log(256), 0.1);
  EXPECT_THAT(column("lr"), Pointwise(DoubleEq(), {1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4}));
  EXPECT_THAT(column("grad_norm"), Each(::testing::Gt(0.1)));
  EXPECT_THAT(column("step_seconds"), Each(::testing::Gt(0)));
  EXPECT_THAT(column("peak_rss_bytes"), Each(::testing::Gt(10 << 20)));
}

TEST_F(Train, WritesValidJsonForSkippedSteps) {
  train({{"steps", "2"}}, {"fp16.enabled=true", "fp16.initial_scale_power=40"});
  ASSERT_EQ(metrics().size(), 2);
  EXPECT_TRUE(metrics()[0].at("grad_norm").is_null());
  EXPECT_NEAR(column("loss").at(1), std::log(256), 0.1);
}

TEST_F(Train, GivesTheSameResultsWhateverTheRanksStageAndAccumulation) {
  train();
  const std::vector<double> losses = column("loss");
  const std::vector<double> norms = column("grad_norm");
  const std::vector<std::pair<std::string, Words>> variants = {
      {"2", {"zero_optimization.stage=0"}},
      {"1", {"gradient_accumulation_steps=4", "managed_gradient_accumulation=false"}},
      {"3", {"zero_optimization.stage=1", "gradient_accumulation_steps=2"}},
      {"2", {"zero_optimization.stage=2", "zero_optimization.offload_optimizer.device=cpu"}},
      {"2", {"zero_optimization.stage=3", "gradient_accumulation_steps=3"}},
      {"2",
       {"zero_optimization.stage=3", "tessera.activation_checkpointing=true",
        "activation_checkpointing.cpu_checkpointing=true"}}};
  for (const auto& [ranks, assignments] : variants) {
    SCOPED_TRACE(ranks + " ranks, " + ::testing::PrintToString(assignments));
    train({{"ranks", ranks}}, assignments);
    EXPECT_THAT(column("loss"), Pointwise(DoubleNear(1e-5), losses));
    EXPECT_THAT(column("grad_norm"), Pointwise(DoubleNear(1e-5), norms));
  }
  train({{"seed", "1"}});
  EXPECT_THAT(column("loss"), Not(Pointwise(DoubleNear(1e-5), losses)));
}

TEST_F(Train, LearnsATextAndContinuesItWithControlBytesEscaped) {
  write("text.txt", repeated("caf\xc3\xa9 \x1b[2J \xc2\x9b!\n", 50));
  const Outcome outcome = train({{"ranks", "2"}, {"steps", "150"}, {"sample", "100"}},
                                {"optimizer.params.lr=1e-2", "zero_optimization.stage=3"});
  EXPECT_LT(column("loss").back(), 0.2);
  EXPECT_THAT(outcome.out, HasSubstr("\ncaf\xc3\xa9 \\x1b[2J \\xc2\\x9b!\n"));
  EXPECT_EQ(outcome.out.find_first_of("\x1b\r\x9b"), std::string::npos);
}

TEST_F(Train, ReportsProgressAndEachRanksMemoryUnderALauncher) {
  Words words = arguments({{"steps", "40"}});
  words.insert(words.begin(), {"launch", "--ranks", "2", "--", TESSERA_COMMAND});
  const Outcome outcome = run(words);
  ASSERT_EQ(outcome.status, 0) << outcome;
  // Embeddings of (256 + 8) x 16, two blocks of 3280, and the last norm.
  EXPECT_THAT(outcome.out, HasSubstr("Training 10816 parameters"));
  EXPECT_THAT(outcome.out, ContainsRegex("step 40/40 +loss [0-9.]+ +lr .* tokens/s .* left\n"));
  EXPECT_THAT(outcome.out, Not(HasSubstr("step 39/40")));
  EXPECT_THAT(outcome.out,
              ContainsRegex("\n +0 host( +[0-9.]+){7}\n(.*\n)? +1 host( +[0-9.]+){7}\n"));
}

TEST_F(Train, TakesTheLocalRankThatDeepSpeedsLauncherPutsFirst) {
  Words words = arguments({{"steps", "1"}});
  words.insert(
      words.begin(),
      {"launch", "--ranks", "2", "--", "sh", "-c",
       R"(exec "$0" --local_rank=$LOCAL_RANK "$@" --local-rank $LOCAL_RANK)", TESSERA_COMMAND});
  const Outcome outcome = run(words);
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("2 x cpu"));
  EXPECT_THAT(run({"--local_rank=1", "train"}), ends_with(2, "LOCAL_RANK is not set"));
}

TEST_F(Train, FillsTheAutoValuesOfAHuggingFaceConfig) {
  write("config.json", R"({"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
      "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
      "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"},
      "optimizer": {"type": "AdamW",
        "params": {"lr": 0.002, "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
      "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto",
        "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}},
      "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}})");
  EXPECT_THAT(train({{"ranks", "2"}, {"steps", "20"}}), ends_with(0, "total_num_steps=20"));
  const std::vector<double> rates = column("lr");
  EXPECT_DOUBLE_EQ(*std::max_element(rates.begin(), rates.end()), 0.002);
  EXPECT_LT(rates.back(), 0.0003);
}

TEST_F(Train, SuppliesAdamWWhenTheConfigHasNoOptimizer) {
  write("config.json", R"({"train_batch_size": 2})");
  EXPECT_THAT(train(), ends_with(0, "using AdamW"));
  EXPECT_THAT(column("lr"), Each(6e-4));
}

TEST_F(Train, EvaluatesEveryByteOnceAfterEachEpoch) {
  write("held_out.txt", "a lazy dog jumps over the quick fox\n");
  const auto evaluations = [&](const std::string& ranks, const std::string& batch) {
    train({{"ranks", ranks},
           {"steps", "99"},
           {"epochs", "2"},
           {"eval-data", "held_out.txt"},
           {"eval-batch-size", batch}});
    std::vector<double> numbers;
    std::istringstream file(read("out/eval.jsonl"));
    for (std::string line; std::getline(file, line);) {
      for (const auto& number : ordered_json::parse(line)) numbers.push_back(number);
    }
    return numbers;
  };
  // 879 targets make 110 sequences, and so 10 steps.
  const std::vector<double> alone = evaluations("1", "5");
  EXPECT_THAT(alone, ElementsAre(10, ::testing::Lt(5.5), 20, ::testing::Lt(alone.at(1))));
  EXPECT_THAT(evaluations("3", "1"), Pointwise(DoubleNear(1e-5), alone));
  EXPECT_EQ(run({"check", "out/resolved_config.json", "--strict"}).status, 0);
}

TEST_F(Train, ReadsTextTheSameHoweverItWasSaved) {
  train();
  const std::vector<double> losses = column("loss");
  std::string windows, old_mac;
  for (const char c : read("text.txt")) {
    windows += c == '\n' ? "\r\n" : std::string(1, c);
    old_mac += c == '\n' ? '\r' : c;
  }
  for (const std::string& saved : {"\xef\xbb\xbf" + windows, old_mac}) {
    write("text.txt", saved);
    train();
    EXPECT_EQ(column("loss"), losses) << ::testing::PrintToString(saved.substr(0, 24));
  }
}

TEST_F(Train, RefusesBadInputOnceAndWritesNothing) {
  write("broken.json", "{\"train_batch_size\": [");
  write("short.txt", "12345678");
  write("wide.txt", repeated({'a', '\0'}, 100));
  write("text.gz", "\x1f\x8b\x08 and so on");
  const std::vector<std::pair<Changes, std::string>> cases = {
      {{{"config", "absent.json"}}, "absent.json"},
      {{{"config", "broken.json"}}, "broken.json"},
      {{{"ranks", "5"}}, "tessera: error:"},
      {{{"ranks", "-1"}}, "--ranks must be from 1"},
      {{{"data", "absent.txt"}}, "absent.txt"},
      {{{"data", "."}}, "--data"},
      {{{"data", "short.txt"}}, "one sequence takes 9"},
      {{{"data", "wide.txt"}}, "UTF-16"},
      {{{"data", "text.gz"}}, "compressed"},
      {{{"model", "llama"}}, "llama"},
      {{{"eval-data", "absent.txt"}}, "--eval-data"},
      {{{"eval-every", "2"}}, "needs --eval-data"},
      {{{"model", "gpt:depth=2"}}, "no setting 'depth'"},
      {{{"model", "gpt:layers=2x"}}, "layers must be a whole number"},
      {{{"model", "gpt:layers=2,layers=3"}}, "given twice"},
      {{{"model", "gpt:width=10,heads=4"}}, "not a multiple"},
      {{{"model", "gpt:vocab=100"}}, "vocab is 100"},
      {{{"seq-len", "0"}}, "sequence length"},
      {{{"steps", "0"}}, "--steps must be from 1"},
      {{{"timeout", "0"}}, "--timeout must be from 1"},
      {{{"steps", "many"}}, "'many'"},
      {{{"output", "text.txt/out"}}, "cannot write text.txt/out"}};
  for (auto [options, message] : cases) {
    options.emplace("ranks", "2");
    EXPECT_THAT(run(arguments(options)), ends_with(2, message));
  }
  EXPECT_THAT(run(arguments({{"ranks", "2"}}), {"RANK=0", "WORLD_SIZE=4"}),
              ends_with(2, "WORLD_SIZE=4"));
  EXPECT_FALSE(exists(path("out")));
}

TEST_F(Train, FailsOnEveryRankWhenTheDiskIsFull) {
  create_directory(path("out"));
  create_symlink("/dev/full", path("out/metrics.jsonl"));
  EXPECT_THAT(run(arguments({{"ranks", "2"}})),
              ends_with(1, "error: cannot write out/metrics.jsonl: No space left"));
}

TEST_F(Train, ResumesOnOtherRanksWithEachStepOnceInItsMetrics) {
  train({{"steps", "7"}});
  const std::vector<double> unbroken = column("loss");
  train({{"steps", "4"}, {"ranks", "2"}, {"save-every", "2"}}, {"zero_optimization.stage=3"});
  EXPECT_THAT(run(arguments({})), ends_with(2, "add --resume"));
  // As if the run had been killed after step 4 was logged and before it was saved.
  write("out/checkpoints/latest", "global_step2\r\n");
  write("out/metrics.jsonl", read("out/metrics.jsonl") + "{\"step\":5,\"lo");
  Words words = arguments({{"steps", "7"}, {"ranks", "3"}}, {"zero_optimization.stage=1"});
  words.emplace_back("--resume");
  EXPECT_THAT(run(words).out, HasSubstr("Resuming after step 2"));
  EXPECT_THAT(column("step"), ElementsAre(1, 2, 3, 4, 5, 6, 7));
  EXPECT_THAT(column("loss"), Pointwise(DoubleNear(1e-5), unbroken));
  std::filesystem::remove(path("out/checkpoints/latest"));
  EXPECT_THAT(run(words).out, HasSubstr("Resuming after step 7"));
  words.insert(words.end(), {"--seed", "5"});
  EXPECT_EQ(run(words).status, 2);
}

TEST_F(Train, NeverReplacesAnExportWithTheWeightsOfAnOlderCheckpoint) {
  train({{"steps", "2"}, {"save-every", "2"}});
  const auto exported_after = [&](const std::string& steps) {
    Words words = arguments({{"steps", steps}});
    words.insert(words.end(), {"--resume", "--export"});
    EXPECT_EQ(run(words).status, 0);
    return read("out/model/model.safetensors");
  };
  const std::string finished = exported_after("5");
  EXPECT_TRUE(exported_after("1") == finished);
  std::filesystem::remove(path("out/checkpoints/latest"));
  EXPECT_TRUE(exported_after("1") == finished);
  EXPECT_THAT(column("step"), ElementsAre(1, 2, 3, 4, 5));
}

TEST_F(Train, FineTunesAtItsDefaultRateOnlyWhereNothingElseGivesOne) {
  Words words = arguments({{"output", "base"}, {"steps", "1"}});
  words.emplace_back("--export");
  ASSERT_EQ(run(words).status, 0);
  write("a.tokens", test::token_bytes(256, std::vector<uint32_t>(200, 7U)));
  write("config.json", R"({"train_batch_size": 2})");
  const auto last_rate = [&](Changes options, const Words& assignments = {}) {
    options.insert({{"model", "base/model"}, {"data", "a.tokens"}});
    Words resuming = arguments(options, assignments);
    resuming.emplace_back("--resume");
    const Outcome outcome = run(resuming);
    EXPECT_EQ(outcome.status, 0) << outcome;
    return column("lr").back();
  };
  EXPECT_EQ(last_rate({}), 5e-5);
  remove_all(path("out"));
  EXPECT_EQ(last_rate({}, {"scheduler={type: 'WarmupLR', params: {warmup_max_lr: [0.001]}}",
                           "scheduler.params.warmup_num_steps=2"}),
            1e-3);
  remove_all(path("out"));
  EXPECT_EQ(last_rate({{"learning-rate", "1e-4"}, {"save-every", "5"}}), 1e-4);
  EXPECT_EQ(last_rate({{"steps", "7"}}), 1e-4);
  EXPECT_EQ(last_rate({{"steps", "8"}}, {"optimizer.params.lr=2e-4"}), 2e-4);
  EXPECT_EQ(last_rate({{"steps", "9"}}), 2e-4);
}

TEST_F(Train, WarnsOfEvaluationDataFromAnotherTokenizer) {
  write("a.tokens", test::token_bytes(256, std::vector<uint32_t>(200, 7U)));
  EXPECT_THAT(train({{"data", "a.tokens"}, {"eval-data", "text.txt"}}),
              ends_with(0, "do not come from one tokenizer"));
  EXPECT_THAT(train({{"data", "a.tokens"}, {"eval-data", "a.tokens"}}).err,
              Not(HasSubstr("tokenizer")));
}

TEST_F(Train, ResumedAfterItsLastStepHasEachEvaluationOnce) {
  const Changes options = {
      {"steps", "4"}, {"save-every", "2"}, {"eval-every", "2"}, {"eval-data", "text.txt"}};
  train(options);
  const std::string unbroken = read("out/eval.jsonl");
  ASSERT_EQ(std::ranges::count(unbroken, '\n'), 2);
  Words words = arguments(options);
  words.emplace_back("--resume");
  EXPECT_THAT(run(words).out, HasSubstr("step 4  evaluation loss"));
  EXPECT_EQ(read("out/eval.jsonl"), unbroken);
}

// Earlier releases wrote these folders, with the arguments below and --steps 3 --save-every 3.
// Never write them anew: they stand for the runs that users have.
TEST_F(Train, ResumesTheRunsOfEarlierReleasesAsIfUnbroken) {
  std::string squares = "0";
  for (int i = 1; i < 40; ++i) squares.append(" ").append(std::to_string(i * i));
  write("text.txt", squares);
  const Words assignments = {"train_batch_size=4", "optimizer.params.lr=1e-2"};
  const std::map<std::string, Changes> runs = {{"before_trainer", {}},
                                               {"shuffled_epochs", {{"epochs", "2"}}}};
  for (auto [name, options] : runs) {
    SCOPED_TRACE(name);
    options.insert({{"model", "gpt:layers=1,width=4,heads=2,vocab=58"},
                    {"seq-len", "4"},
                    {"seed", "7"},
                    {"steps", "12"}});
    train(options, assignments);
    const std::vector<double> unbroken = column("loss");
    remove_all(path("out"));
    copy(std::filesystem::path(SAVED_RUNS) / name, path("out"),
         std::filesystem::copy_options::recursive);
    const auto resume = [&](const Changes& changes) {
      Words words = arguments(changes, assignments);
      words.emplace_back("--resume");
      return run(words);
    };
    EXPECT_THAT(resume(options).out, HasSubstr("Resuming after step 3"));
    EXPECT_THAT(column("loss"), Pointwise(DoubleNear(1e-5), unbroken));
    options["seed"] = "8";
    EXPECT_THAT(resume(options), ends_with(2, "had seed 7"));
    remove_all(path("out"));
  }
}

TEST_F(Train, TakesTheWarmUpOfAnEarlierReleasesRunFromItsArguments) {
  copy(std::filesystem::path(SAVED_RUNS) / "shuffled_epochs", path("out"),
       std::filesystem::copy_options::recursive);
  write("out/arguments.json", R"({"warmup_steps": 10})");
  write("text.txt", repeated("1 ", 80));
  Words words = arguments(
      {{"model", "gpt:layers=1,width=4,heads=2,vocab=58"}, {"seq-len", "4"}, {"seed", "7"}},
      {"optimizer.params.lr=1e-2"});
  words.emplace_back("--resume");
  EXPECT_THAT(run(words), ends_with(0, "keeping the saved run's --warmup-steps 10"));
  EXPECT_DOUBLE_EQ(column("lr").back(), 0.005);
}

TEST_F(Train, SavesAndEndsWellOnSigtermAndTheCheckpointExports) {
  const pid_t launcher = start(arguments({{"ranks", "2"}, {"steps", "100000000"}}));
  ASSERT_TRUE(eventually([&] { return !read("out/metrics.jsonl").empty(); }));
  kill(launcher, SIGTERM);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_EQ(read("out/checkpoints/latest"), "global_step" + std::to_string(metrics().size()));

  EXPECT_EQ(run({"export", "out/checkpoints", "w.safetensors", "--dtype", "bf16"}).status, 0);
  EXPECT_THAT(read("w.safetensors").substr(8),
              ContainsRegex(R"("transformer.wte.weight":[^}]*BF16)"));
  EXPECT_THAT(run({"export", "out/checkpoints", "w.safetensors", "--dtype", "int8"}),
              ends_with(2, "choose fp32"));
  EXPECT_THAT(run({"export", "out", "w.safetensors"}),
              ends_with(2, "neither manifest.json nor latest"));
}

TEST_F(Train, FinishesItsExportOnSigterm) {
  Words words = arguments({{"model", "gpt:layers=8,width=384,heads=2"}, {"steps", "1"}},
                          {"train_batch_size=1"});
  words.emplace_back("--export");
  const pid_t process = start(words);
  ASSERT_TRUE(eventually([&] { return exists(path("out/model")); }));
  kill(process, SIGSTOP);
  siginfo_t event{};
  waitid(P_PID, process, &event, WSTOPPED | WEXITED | WNOWAIT);
  if (exists(path("out/model/config.json"))) GTEST_SKIP() << "the export was too quick to catch";
  kill(process, SIGTERM);
  kill(process, SIGCONT);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_TRUE(exists(path("out/model/model.safetensors")));
  EXPECT_TRUE(exists(path("out/model/config.json")));
}

TEST_F(Train, KeepsAnEarlierExportAndRefusesAnotherTokenizersFile) {
  Words words = arguments({{"model", "gpt:layers=1,width=16,heads=2,vocab=2000"}});
  words.emplace_back("--export");
  ASSERT_EQ(run(words).status, 0);
  const std::string earlier = read("out/metrics.jsonl");
  EXPECT_THAT(run(words), ends_with(2, "holds the model of an earlier run"));
  words.emplace_back("--resume");
  EXPECT_THAT(run(words), ends_with(2, "left no checkpoint to resume"));
  EXPECT_EQ(read("out/metrics.jsonl"), earlier);

  const auto fine_tune = [&](uint32_t vocab, const std::string& output) {
    write("a.tokens", test::token_bytes(vocab, std::vector<uint32_t>(200, 7U)));
    return run(arguments({{"model", "out/model"}, {"data", "a.tokens"}, {"output", output}}));
  };
  EXPECT_THAT(fine_tune(2000, "out"), ends_with(2, "holds the model that was loaded"));
  EXPECT_THAT(fine_tune(975, "tuned"), ends_with(2, "vocab of 975, but the model's is 2000"));
  EXPECT_EQ(fine_tune(976, "tuned").status, 0);
}

TEST_F(Train, LeavesWholeMetricsAndNoProcessAfterCtrlC) {
  const pid_t launcher = start(arguments({{"ranks", "2"}, {"steps", "100000000"}}));
  ASSERT_TRUE(eventually([&] { return !read("out/metrics.jsonl").empty(); }));
  const auto count_in_folder = [&] {
    return std::count_if(std::filesystem::directory_iterator("/proc"), {},
                         [&](const auto& process) {
                           std::error_code gone;
                           return equivalent(process.path() / "cwd", path("."), gone);
                         });
  };
  EXPECT_GE(count_in_folder(), 3);
  kill(launcher, SIGINT);
  EXPECT_EQ(finish().status, 128 + SIGINT);
  EXPECT_EQ(count_in_folder(), 0);
  EXPECT_EQ(column("step").back(), metrics().size());
}

}  // namespace
}  // namespace tessera::command_test
