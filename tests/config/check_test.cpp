// `tessera check`, called in this process.
#include "engine/config/check.h"

#include <nlohmann/json.hpp>

#include "integrations/command/commands.h"
#include "tests/config/support.h"

namespace tessera::config {
namespace {

using testing::ContainsRegex;

struct Printed {
  std::string out;
  std::string err;
  std::string thrown;
};

Printed run_check(const std::string& text, command::Arguments arguments = {}) {
  const test::Scratch scratch;
  arguments.push_back(scratch.put("ds.json", text));
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  std::string thrown;
  try {
    if (command::check(arguments) != 0) thrown = "a status other than 0";
  } catch (const std::exception& error) {
    thrown = error.what();
  }
  return {testing::internal::GetCapturedStdout(), testing::internal::GetCapturedStderr(), thrown};
}

constexpr const char* kChecked = R"({
  "train_batch_size": 32, "gradient_accumulation_steps": 2, "typo": 1, "sparse_gradients": true,
  "bfloat16": {"enabled": true},
  "zero_optimization": {"stage": 2, "cpu_offload": true, "reduce_bucket_size": 5e8},
  "optimizer": {"type": "adamw", "params": {"lr": "auto"}}
})";

TEST(Check, PrintsASummaryAndKeepsRemarksApart) {
  const Printed printed = run_check(kChecked, {"--ranks", "4"});
  EXPECT_EQ(printed.thrown, "");
  EXPECT_THAT(printed.out, testing::EndsWith("ds.json is valid.\n"
                                             "ranks      4\n"
                                             "batch      32 (micro-batch 4, accumulation 2)\n"
                                             "precision  bf16\n"
                                             "stage      2, optimizer on cpu\n"
                                             "optimizer  AdamW\n"
                                             "scheduler  none\n"));
  EXPECT_THAT(printed.err, AllOf(ContainsRegex("warning: .*ds.json:2: typo: unknown key"),
                                 HasSubstr("no effect: sparse_gradients\n"),
                                 HasSubstr("left \"auto\": optimizer.params.lr\n")));
}

TEST(Check, PrintsWhatANodeSends) {
  const auto sent = [](const std::string& setting) {
    return run_check(
               "train_batch_size: 64, gradient_accumulation_steps: 4, zero_optimization: {stage: "
               "3}",
               {"--params=1048576", "--ranks=16", "--ranks-per-node=8", "--set=" + setting})
        .out;
  };
  // Twelve gathers and reductions of 4 MiB, of which a ring sends 15/16 on each link.
  EXPECT_THAT(sent("tessera.shard_size=16"), ContainsRegex("GPUs +315.0 +45.0\nCPUs +336.0 +24.0"));
  EXPECT_THAT(sent("tessera.shard_size=node"),
              AllOf(HasSubstr("within groups of 8 ranks"),
                    ContainsRegex("GPUs +336.0 +4.0\nCPUs +336.0 +4.0")));
  EXPECT_THAT(sent("zero_optimization.zero_hpz_partition_size=8"),
              ContainsRegex("CPUs +336.0 +16.0"));
}

TEST(Check, WarnsOfGroupsThatStraddleNodes) {
  const Printed printed =
      run_check("train_batch_size: 6, zero_optimization: {stage: 2, mics_shard_size: 2}",
                {"--params=1B", "--ranks=6", "--ranks-per-node=3"});
  EXPECT_THAT(printed.err, HasSubstr("groups of 2 ranks straddle nodes of 3"));
  EXPECT_THAT(printed.out, Not(HasSubstr("GPUs")));
}

TEST(Check, JudgesASizeOfGroupsOnlyWhereItKnowsTheRanks) {
  const std::string config =
      "train_batch_size: 'auto', zero_optimization: {stage: 3, mics_shard_size: 8}";
  EXPECT_EQ(run_check(config).thrown, "");
  EXPECT_THAT(run_check(config, {"--ranks=12"}).thrown,
              HasSubstr("8 does not divide the 12 ranks; choose from 1, 2, 3, 4, 6, 12"));
  EXPECT_THAT(
      run_check(config, {"--ranks=16", "--set=zero_optimization.zero_hpz_partition_size=3"}).thrown,
      HasSubstr("3 does not divide the 8 ranks of a shard group"));
  EXPECT_THAT(run_check(config, {"--ranks=16", "--set=tessera.shard_size=4"}).thrown,
              HasSubstr("differs from tessera.shard_size"));
  EXPECT_THAT(run_check(config, {"--ranks=16", "--ranks-per-node=3"}).thrown,
              HasSubstr("does not divide the 16 ranks"));
}

TEST(Check, DoesNotPassOffADefaultAsTheValueOfAnAuto) {
  EXPECT_THAT(run_check("train_batch_size: 'auto', fp16: {enabled: 'auto'}, optimizer: 'auto'").out,
              AllOf(HasSubstr("batch      auto (micro-batch auto,"), HasSubstr("precision  auto"),
                    HasSubstr("optimizer  auto")));
  EXPECT_THAT(run_check("train_batch_size: 1, bf16: {enabled: 'auto'}", {"--params=1B"}).err,
              HasSubstr("the estimate is for fp32"));
}

TEST(Check, JsonIsTheResolvedConfigAndNothingElse) {
  const Printed printed = run_check(kChecked, {"--json", "--ranks=4", "--params=1B"});
  const auto json = nlohmann::json::parse(printed.out);
  EXPECT_EQ(json.at("train_micro_batch_size_per_gpu"), 4);
  EXPECT_EQ(json.at("gradient_clipping"), 1);
  EXPECT_EQ(json.at("bf16").at("enabled"), true);
  EXPECT_EQ(json.at("zero_optimization").at("offload_optimizer").at("device"), "cpu");
  EXPECT_EQ(json.at("zero_optimization").at("reduce_bucket_size").dump(), "500000000");
  EXPECT_EQ(json.at("optimizer").at("params").at("lr"), "auto");
  EXPECT_FALSE(json.contains("bfloat16") || json.contains("typo"));
  EXPECT_THAT(printed.err, HasSubstr("optimizer state"));
  EXPECT_EQ(run_check(printed.out, {"--json", "--ranks=4", "--strict"}).out, printed.out);
}

TEST(Check, EstimatesMemoryPerRankAndTier) {
  EXPECT_THAT(
      run_check(kChecked, {"--ranks=4", "--params=104857600"}).out,
      AllOf(ContainsRegex("weights +200.0 +0.0 +0.0"), ContainsRegex("masters +0.0 +100.0 +0.0"),
            ContainsRegex("optimizer state +0.0 +200.0 +0.0")));
}

TEST(Check, WithoutRanksTakesThoseThatTheBatchSizesImply) {
  const std::string sizes = "train_micro_batch_size_per_gpu: 2, gradient_accumulation_steps: 2\n";
  EXPECT_THAT(run_check(sizes).out, HasSubstr("ranks      1\n"));
  EXPECT_THAT(run_check(sizes + "train_batch_size: 12").err, HasSubstr("fit only 3 ranks"));
  EXPECT_THAT(run_check(sizes + "train_batch_size: 12", {"--ranks=1"}).thrown, HasSubstr("1 rank"));
  EXPECT_THAT(run_check(sizes + "train_batch_size: 10").thrown, HasSubstr("do not fit"));
}

// F46
TEST(Check, RefusesBeforeItPrintsAnything) {
  const Case cases[] = {{"--strict", "ds.json:2: typo: unknown key"},
                        {"--ranks=3", "x 3 ranks"},
                        {"--ranks=0", "--ranks must be from 1"},
                        {"--params=x", "no count of parameters"},
                        {"--set=zero_optimization.stage=4", "from 0 to 3"},
                        {"other.json", "too many positional"}};
  for (const auto& [argument, cause] : cases) {
    const Printed printed = run_check(kChecked, {argument});
    EXPECT_THAT(printed.thrown, HasSubstr(cause));
    EXPECT_EQ(printed.out + printed.err, "");
  }
  EXPECT_THAT(test::message_of<std::exception>([] { command::check({}); }),
              HasSubstr("name the config"));
}

TEST(Check, ReadsCountsAsPeopleWriteThem) {
  for (const char* count : {"1300000000", "1.3e9", "1.3B", "1.3b", "1.3G", "1300M", "0.0013T"}) {
    EXPECT_EQ(parse_parameter_count(count), 1'300'000'000) << count;
  }
  for (const char* bad : {"", "B", "0", "-1", "1.5", "1,300", "7GB", "nan", "2e15", "1e308T"}) {
    EXPECT_THROW(parse_parameter_count(bad), UsageError) << bad;
  }
}

}  // namespace
}  // namespace tessera::config
