#include "tests/integrations/trainer/regression.h"

namespace tessera::testing {
namespace {

/// The engine's config and the notices, after these flags on top of `config`, on one rank.
std::pair<Config, std::string> with_flags(const char* config, std::vector<const char*> flags) {
  flags.insert(flags.begin(), "program");
  TrainerArguments arguments{.config = Config::from_string(config)};
  EXPECT_TRUE(arguments.parse(static_cast<int>(flags.size()), flags.data()));
  const auto model = seeded<Mlp>(0);
  Log log;
  Trainer trainer(model, arguments,
                  {.training = Regression(100).task(model),
                   .engine = {.world = World::single_process(), .log = log.sink()}});
  const Config resolved = trainer.engine().config();
  return {resolved, log.text};
}

TEST(Arguments, FillAutoWithoutOverridingAnything) {
  const auto [config, notices] = with_flags(
      R"({train_batch_size: "auto", train_micro_batch_size_per_gpu: "auto",
      gradient_accumulation_steps: "auto", gradient_clipping: "auto",
      fp16: {enabled: "auto"}, bf16: {enabled: "auto"},
      optimizer: {type: "AdamW", params: {lr: "auto", weight_decay: "auto", eps: "auto"}},
      scheduler: {type: "WarmupDecayLR", params: {warmup_max_lr: "auto", warmup_num_steps: "auto",
                                                  total_num_steps: "auto"}}})",
      {"--epochs=3", "--micro-batch-size=4", "--accumulation-steps=2", "--learning-rate=0.01",
       "--weight-decay=0.2", "--warmup-steps=5", "--gradient-clipping=0.5", "--precision=bf16"});
  const std::map<std::string, double> expected = {{"train_batch_size", 8},
                                                  {"gradient_clipping", 0.5},
                                                  {"optimizer.params.lr", 0.01},
                                                  {"optimizer.params.weight_decay", 0.2},
                                                  {"scheduler.params.warmup_max_lr", 0.01},
                                                  {"scheduler.params.warmup_num_steps", 5},
                                                  {"scheduler.params.total_num_steps", 39}};
  for (const auto& [path, value] : expected) EXPECT_EQ(config.get<double>(path), value) << path;
  EXPECT_TRUE(config.get<bool>("bf16.enabled"));
  EXPECT_THAT(notices, Not(HasSubstr("overrides")));
}

TEST(Arguments, OverrideTheFileWithANoticeEach) {
  const auto [config, notices] = with_flags(
      R"({train_batch_size: 8, fp16: {enabled: true}, zero_optimization: {stage: 1},
      optimizer: {type: "AdamW", params: {lr: "0.1", weight_decay: 0.2}},
      scheduler: {type: "WarmupLR", params: {warmup_max_lr: 0.1}}})",
      {"--learning-rate=0.01", "--weight-decay=0.2", "--precision=fp32", "--set",
       "zero_optimization.stage=2"});
  EXPECT_EQ(config.get<double>("scheduler.params.warmup_max_lr"), 0.01);
  EXPECT_FALSE(config.get("fp16.enabled", false));
  EXPECT_THAT(notices, AllOf(HasSubstr("optimizer.params.lr: 0.01 instead of 0.1"),
                             HasSubstr("--precision overrides the config's fp16.enabled"),
                             HasSubstr("--set overrides the config's zero_optimization.stage"),
                             Not(HasSubstr("weight_decay"))));
}

TEST(Arguments, KeepTheGlobalBatchUnlessTheyDecideIt) {
  const auto sizes = [](const std::vector<const char*>& flags) {
    const Config config = with_flags(R"({train_batch_size: 12, train_micro_batch_size_per_gpu: 4,
                                        gradient_accumulation_steps: 3})",
                                     flags)
                              .first;
    return std::pair(config.get<int>("train_micro_batch_size_per_gpu"),
                     config.get<int>("gradient_accumulation_steps"));
  };
  EXPECT_EQ(sizes({"--micro-batch-size=2"}), std::pair(2, 6));
  EXPECT_EQ(sizes({"--accumulation-steps=2"}), std::pair(6, 2));
  EXPECT_EQ(sizes({"--batch-size=2"}), std::pair(2, 1));
  EXPECT_EQ(sizes({"--batch-size=20"}), std::pair(4, 5));
  EXPECT_EQ(sizes({"--micro-batch-size=5", "--accumulation-steps=7"}), std::pair(5, 7));
  EXPECT_THAT(refusal<ConfigError>([&] { sizes({"--micro-batch-size=5"}); }),
              HasSubstr("do not fit"));
}

TEST(Arguments, MayBeginWithALaunchersLocalRank) {
  for (const char* first : {"--local_rank=0", "--local-rank=0", "--local_rank=-1"}) {
    const std::vector<const char*> flags = {"program", first, "--deterministic"};
    TrainerArguments arguments;
    EXPECT_TRUE(arguments.parse(3, flags.data()));
    EXPECT_TRUE(arguments.deterministic);
  }
}

TEST(Arguments, AreRefusedWithTheirFlag) {
  const std::vector<std::pair<std::vector<const char*>, std::string>> cases = {
      {{"--epochs=0"}, "--epochs must be from 1"},
      {{"--steps=1.5"}, "--steps"},
      {{"--learning-rate=nan"}, "--learning-rate must be"},
      {{"--precision=int8"}, "choose fp32"},
      {{"--epoch=2"}, "see --help"},
      {{"stray"}, "see --help"},
      {{"--local_rank=99"}, "and LOCAL_RANK is"},
      {{"--resume"}, "give --output"},
      {{"--eval-every=2"}, "no data to evaluate on"},
      {{"--drop-last", "--batch-size=101"}, "leaves none of the 100"}};
  for (const auto& [flags, message] : cases) {
    EXPECT_THAT(refusal([&, given = flags] { with_flags("{}", given); }), HasSubstr(message));
  }
}

}  // namespace
}  // namespace tessera::testing
