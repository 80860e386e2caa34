#include "integrations/tune/search.h"

#include <gmock/gmock.h>

#include "engine/config/resolve.h"
#include "tessera/error.h"

namespace tessera::tune {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using enum OffloadDevice;

constexpr int64_t kMillion = 1'000'000;
constexpr const char* kBatch = "train_batch_size: 48, train_micro_batch_size_per_gpu: 3\n";

/// 32 million parameters under Adam on 4 GPUs: 512, 320, 224 and 128 MB at stages 0 to 3.
Subject subject_of(const std::string& text, const std::string& nvme_path = "") {
  const Config config = Config::from_string(text);
  return {{.ranks = 4,
           .accelerator = true,
           .model = {32 * kMillion, 32 * kMillion, 64 * kMillion},
           .given_config = config.to_json(),
           .resolved_config = config::resolve(config, {.world_size = 4}).config.to_json()},
          nvme_path};
}

/// Sharding and offload cost time. Larger batches save some, and take 20 MB for each sample.
struct Machine {
  Outcome run(const Choice& choice) {
    tried.push_back(choice);
    const int64_t fed = follows ? choice.micro_batch : 3;
    const int64_t bytes = subject.planned(choice)[MemoryTier::device] + 20 * kMillion * fed;
    if (bytes > device_bytes) return {.verdict = Verdict::too_large};
    const int64_t slowness = 10 * choice.stage + 100 * static_cast<int64_t>(choice.optimizer) +
                             24 / choice.micro_batch +
                             (choice.unit_size > 0 && choice.unit_size < kMillion ? 0 : 1);
    return {.verdict = Verdict::measured,
            .samples_per_second = 1e3 / static_cast<double>(slowness),
            .last = {.unit_numel = kMillion,
                     .read_micro_batch = true,
                     .first_batch_extent = static_cast<double>(fed)}};
  }

  Search search(int max_trials = 20) {
    Bytes budget = kNoBudget;
    budget[MemoryTier::device] = device_bytes;
    Search search(
        subject, budget, max_trials, [this](const Choice& choice) { return run(choice); },
        run(subject.given()));
    search.run();
    return search;
  }

  int64_t device_bytes;
  bool follows = true;
  Subject subject = subject_of(kBatch);
  std::vector<Choice> tried = {};
};

TEST(Search, TurnsAutomaticPlacementOffForItsOwnChoices) {
  const std::string automatic = std::string(kBatch) + "tessera: {placement: 'auto'}";
  EXPECT_THAT(subject_of(automatic).overrides({2, cpu, none, 3}),
              Contains("tessera.placement=\"manual\""));
  EXPECT_THAT(subject_of(kBatch).overrides({0, none, none, 3}), IsEmpty());
}

TEST(Search, PlansWithCompactStateAndShardGroups) {
  const auto planned = [](const std::string& more, int stage) {
    const Subject subject = subject_of(std::string(kBatch) + "bf16: {enabled: true}, " + more);
    return subject.planned({stage, none, none, 3})[MemoryTier::device];
  };
  const int64_t compact = planned("tessera: {master_bits: 16, moment_bits: 16}", 0);
  EXPECT_EQ(planned("", 0) - compact, 8 * 32 * kMillion);
  EXPECT_EQ(planned("zero_optimization: {stage: 1}, tessera: {shard_size: 2}", 3),
            2 * planned("", 3));
  const std::string secondary = "zero_optimization: {stage: 3, zero_hpz_partition_size: 2}";
  EXPECT_EQ(planned(secondary, 3) - planned("", 3), 32 * kMillion);
  EXPECT_EQ(planned(secondary, 2), planned("", 2));
}

TEST(Search, WithRoomFindsTheFastestOfEverything) {
  Machine machine{1000 * kMillion};
  const Search search = machine.search();
  EXPECT_EQ(search.best()->choice, (Choice{0, none, none, 12, kMillion / 4}));
  EXPECT_FALSE(search.cut_short());
}

TEST(Search, RunsNothingThatThePlanRulesOut) {
  Machine machine{300 * kMillion};
  EXPECT_EQ(machine.search().best()->choice, (Choice{2, none, none, 3, kMillion / 4}));
  EXPECT_THAT(machine.tried, Each(Field(&Choice::stage, testing::Ne(1))));
}

TEST(Search, TradesTheMicroBatchForLessOffload) {
  Machine machine{170 * kMillion};
  EXPECT_EQ(machine.search().best()->choice, (Choice{3, none, none, 1, kMillion / 4}));
}

TEST(Search, ShrinksTheMicroBatchWhenNothingElseFits) {
  Machine machine{45 * kMillion};
  EXPECT_EQ(machine.search().best()->choice, (Choice{3, cpu, cpu, 2, kMillion / 4}));
}

TEST(Search, DoesNotBelieveAProgramThatFeedsItsOwnBatchSize) {
  Machine machine{1000 * kMillion, false};
  const Search search = machine.search();
  EXPECT_TRUE(search.micro_batch_ignored());
  EXPECT_EQ(search.best()->choice.micro_batch, 3);
}

TEST(Search, KeepsToItsLimitOnTrials) {
  Machine machine{1000 * kMillion};
  EXPECT_TRUE(machine.search(3).cut_short());
  EXPECT_EQ(machine.tried.size(), 3);
}

TEST(Search, TriesNvmeOnlyWithAFolder) {
  Machine machine{1000 * kMillion};
  machine.search();
  EXPECT_THAT(machine.tried, Each(Field(&Choice::optimizer, testing::Ne(nvme))));
  machine.subject = subject_of(kBatch, "/swap");
  machine.search();
  EXPECT_THAT(machine.tried, Contains(Field(&Choice::optimizer, nvme)));
}

std::vector<std::string> changes(const std::string& file, const Subject& subject,
                                 const Choice& choice) {
  const Config config = Config::from_string(file);
  return config::differences(config, subject.tuned(config, choice));
}

TEST(Tuned, ChangesOnlyWhatItMust) {
  const std::string file = std::string(kBatch) +
                           "gradient_accumulation_steps: 'auto', zero_optimization: {stage: '2', "
                           "reduce_bucket_size: 'auto', allgather_bucket_size: 5}";
  const Subject subject = subject_of(file);
  EXPECT_THAT(changes(file, subject, subject.given()), IsEmpty());
  EXPECT_THAT(changes(file, subject, {2, none, none, 6, 9}),
              ElementsAre("train_micro_batch_size_per_gpu: 3 versus 6",
                          "zero_optimization.allgather_bucket_size: 5 versus 9",
                          testing::StartsWith("tessera: unset")));
}

TEST(Tuned, KeepsTheGlobalBatchHoweverItWasGiven) {
  const std::string program = "train_micro_batch_size_per_gpu: 4, gradient_accumulation_steps: 3";
  for (const char* file : {"train_micro_batch_size_per_gpu: 4, gradient_accumulation_steps: 3",
                           "train_batch_size: 'auto', train_micro_batch_size_per_gpu: 'auto'",
                           "train_batch_size: 8"}) {
    const Config tuned = subject_of(program).tuned(Config::from_string(file), {0, none, none, 2});
    const config::BatchSettings batch = config::resolve(tuned, {.world_size = 4}).settings.batch;
    EXPECT_EQ(batch.global, 48) << file;
    EXPECT_EQ(batch.micro, 2) << file;
  }
}

TEST(Tuned, KeepsTheGlobalBatchWhenAFlagPutsTheMicroBatchBack) {
  const std::string micro = "train_micro_batch_size_per_gpu: 4\n";
  for (const char* file : {"{}", "train_batch_size: 'auto'"}) {
    Config tuned = subject_of(micro).tuned(Config::from_string(file), {0, none, none, 2});
    tuned.set("train_micro_batch_size_per_gpu", 4);
    EXPECT_EQ(config::resolve(tuned, {.world_size = 4}).settings.batch.global, 16) << file;
  }
}

TEST(Tuned, NamesWhatTheProgramSetsOverTheFile) {
  const Subject subject = subject_of(std::string(kBatch) + "zero_optimization: {stage: 1}");
  EXPECT_THAT(subject.contested(Config::from_string(kBatch), {2, none, none, 6}),
              ElementsAre("zero_optimization.stage=1"));
}

TEST(Overrides, UndoOldSpellingsOpenAutoSectionsAndKeepAPathAsText) {
  const std::string path = "a \"b\"\n#c=1";
  const std::string file =
      std::string(kBatch) + "zero_optimization: {cpu_offload: true, offload_param: 'auto'}";
  Config config = Config::from_string(file);
  for (const std::string& line : subject_of(file, path).overrides({3, none, nvme, 3})) {
    EXPECT_EQ(line.find('\n'), std::string::npos);
    config.assign(line);
  }
  const config::ZeroSettings zero = config::resolve(config, {.world_size = 4}).settings.zero;
  EXPECT_EQ(zero.offload_optimizer.device, none);
  EXPECT_EQ(zero.offload_param.nvme_path, path);
}

TEST(Sizes, AreReadAsPeopleWriteThem) {
  for (const char* text : {"1.5GiB", "1.5G", "1.5 gi", "1536MiB", "1610612736"})
    EXPECT_EQ(parse_size("", text), 1536 << 20) << text;
  EXPECT_EQ(parse_size("", "2GB"), 2000 * kMillion);
  for (const char* text : {"", "24", "-1G", "G", "1,5G", "3 apples", "1e30"})
    EXPECT_THROW(parse_size("", text), UsageError) << text;
}

}  // namespace
}  // namespace tessera::tune
