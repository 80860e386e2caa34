#include <algorithm>
#include <nlohmann/json.hpp>

#include "tests/integrations/command.h"

namespace tessera::command_test {
namespace {

using ::testing::HasSubstr;

class Bench : public CommandTest {
 protected:
  /// As on a machine without a GPU.
  Outcome bench(Words options) {
    options.insert(options.begin(), {"bench", "offload"});
    return run(options, {"CUDA_VISIBLE_DEVICES="});
  }
};

TEST_F(Bench, ReportsTheDiskTheUpdateAndTheStepOfAllRanksAsJson) {
  const std::string folder = "a \"disk\"";
  const Outcome outcome = bench({"--params", "50K", "--ranks", "2", "--nvme-path", folder, "--json",
                                 "--set", "aio.queue_depth=3"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  const auto report = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(report.at("ranks"), 2);
  const auto& nvme = report.at("nvme");
  EXPECT_EQ(nvme.at("path"), folder);
  EXPECT_EQ(nvme.at("configured").at("aio").at("queue_depth"), 3);
  EXPECT_EQ(report.at("suggested").at("aio"), nvme.at("best").at("aio"));
  for (const char* figure :
       {"/nvme/configured/read_bytes_per_second", "/nvme/best/write_bytes_per_second",
        "/cpu_update/parameters_per_second", "/step/seconds", "/step/transfer_seconds"}) {
    EXPECT_GT(report.at(nlohmann::json::json_pointer(figure)).get<double>(), 0) << figure;
  }
  const auto step = [&](const char* key) { return report.at("step").at(key).get<double>(); };
  const double forward = step("forward_seconds"), update = step("update_seconds");
  EXPECT_GT(std::min({forward, update, step("backward_seconds")}), 0);
  EXPECT_NEAR(step("bound_seconds"), step("backward_seconds") + std::max(forward, update), 1e-9);
  EXPECT_DOUBLE_EQ(step("over_bound"), step("seconds") / step("bound_seconds"));
  const double saved = step("synchronous_seconds") - (forward + step("backward_seconds") + update);
  EXPECT_DOUBLE_EQ(step("hidden_share"), std::clamp(saved / step("transfer_seconds"), 0.0, 1.0));
  EXPECT_TRUE(report.at("bus").is_null());
  EXPECT_TRUE(report.at("suggested").at("ratio").is_null());
  ASSERT_EQ(report.at("lacks").size(), 1);
  EXPECT_THAT(report.at("lacks").at(0).get<std::string>(), HasSubstr("no GPU"));
  EXPECT_TRUE(std::filesystem::is_empty(path(folder)));
}

TEST_F(Bench, FollowsTheConfigWithoutItsMonitorsAndSaysWhatItLacks) {
  write("config.json", R"({"train_batch_size": 2, "gradient_accumulation_steps": 2,
      "csv_monitor": {"enabled": true, "output_path": "curves"},
      "tensorboard": {"enabled": true, "output_path": "curves"},
      "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}})");
  const Outcome outcome =
      bench({"--config", "config.json", "--model", "gpt:layers=1,width=32", "--seq-len", "8"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const char* text : {"21216 parameters", "stage 3", "Bound", "CPU update", "no GPU",
                           "--nvme-path", "nothing to hide"}) {
    EXPECT_THAT(outcome.out, HasSubstr(text));
  }
  EXPECT_FALSE(exists(path("curves")));
}

TEST_F(Bench, StartsRanksOfItsOwnInATaskOfSrun) {
  const Outcome outcome =
      run({"bench", "offload", "--params", "50K", "--ranks", "2", "--json"},
          {"CUDA_VISIBLE_DEVICES=", "SLURM_STEP_NUM_TASKS=3", "SLURM_PROCID=1", "SLURM_JOB_ID=7"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_EQ(nlohmann::json::parse(outcome.out).at("ranks"), 2);
}

TEST_F(Bench, RefusesBadInput) {
  EXPECT_THAT(run({"bench", "disks"}), ends_with(2, "can only be offload"));
  EXPECT_THAT(bench({"--params", "many"}), ends_with(2, "no count of parameters"));
  EXPECT_THAT(bench({"--params", "2e12"}), ends_with(2, "at most 1e12"));
  EXPECT_THAT(bench({"--params", "1e12"}), ends_with(2, "are available"));
  EXPECT_THAT(bench({"--params", "1M", "--model", "gpt"}), ends_with(2, "leave one out"));
  EXPECT_THAT(bench({"--seq-len", "0"}), ends_with(2, "--seq-len must be from 1"));
  EXPECT_THAT(bench({"--ranks", "0"}), ends_with(2, "--ranks must be from 1"));
  EXPECT_THAT(bench({"--config", "missing.json"}), ends_with(2, "missing.json"));
  EXPECT_THAT(bench({"--ranks", "2", "--set", "aio.block_size=0"}), ends_with(2, "aio.block_size"));
  write("file", "");
  EXPECT_THAT(bench({"--ranks", "2", "--nvme-path", "file"}), ends_with(2, "a writable folder"));
}

}  // namespace
}  // namespace tessera::command_test
