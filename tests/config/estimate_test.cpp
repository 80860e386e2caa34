#include "engine/config/estimate.h"

#include "tests/config/support.h"

namespace tessera::config {
namespace {

/// The bytes of weights, gradients, masters and optimizer state on one of 4 ranks.
std::vector<int64_t> bytes_on(MemoryTier tier, const std::string& keys, int64_t parameters = 4,
                              MemoryTier compute = MemoryTier::device) {
  const MemoryReport report{.use = estimate_memory(settings(keys), parameters, 4, compute)};
  std::vector<int64_t> bytes;
  for (const MemoryKind kind : {MemoryKind::weights, MemoryKind::gradients, MemoryKind::masters,
                                MemoryKind::optimizer_state}) {
    bytes.push_back(report.of(kind, tier).peak_bytes);
  }
  return bytes;
}

TEST(Estimate, EachStageShardsOneMoreKind) {
  const auto stage = [](const std::string& number, const std::string& more = "") {
    return bytes_on(MemoryTier::device, "zero_optimization: {stage: " + number + "}" + more);
  };
  const std::string bf16 = ", bf16: {enabled: true}";
  EXPECT_THAT(stage("0"), ElementsAre(16, 16, 0, 32));
  EXPECT_THAT(stage("3"), ElementsAre(4, 4, 0, 8));
  EXPECT_THAT(stage("0", bf16), ElementsAre(8, 16, 16, 32));
  EXPECT_THAT(stage("1", bf16), ElementsAre(8, 4, 4, 8));
  EXPECT_THAT(stage("1", bf16 + ", gradient_accumulation_steps: 2"), ElementsAre(8, 16, 4, 8));
  EXPECT_THAT(stage("2", bf16), ElementsAre(8, 4, 4, 8));
  EXPECT_THAT(stage("3", bf16), ElementsAre(2, 4, 4, 8));
  EXPECT_THAT(stage("3", bf16 + ", data_types: {grad_accum_dtype: 'bf16'}"),
              ElementsAre(2, 2, 4, 8));
}

TEST(Estimate, KnowsCompactStateByOurKeysAndByDeepSpeeds) {
  const auto with = [](const std::string& keys) { return bytes_on(MemoryTier::device, keys, 16); };
  const std::string both = "bf16_master_weights_and_grads: true, bf16_optimizer_states: true}";
  EXPECT_THAT(with("bf16: {enabled: true}, tessera: {master_bits: 24, moment_bits: 8}"),
              ElementsAre(32, 64, 16, 34));
  EXPECT_THAT(with("bf16: {enabled: true, " + both), ElementsAre(32, 32, 0, 64));
  EXPECT_THAT(with("bf16: {enabled: true, " + both + ", data_types: {grad_accum_dtype: 'fp32'}"),
              ElementsAre(32, 64, 0, 64));
  EXPECT_THAT(with("bf16: {enabled: false, " + both), ElementsAre(64, 64, 0, 128));
  EXPECT_THAT(with("fp16: {enabled: true, fp16_master_weights_and_grads: true}"),
              ElementsAre(32, 32, 0, 128));
}

TEST(Estimate, ShardsWithinGroupsAndCountsSecondaryShards) {
  const auto with = [](const std::string& key) {
    const std::string keys = "zero_optimization: {stage: 3, " + key + "}";
    const MemoryReport report{
        .use = estimate_memory(resolved(keys, {.world_size = 4}).settings, 4, 4)};
    return std::vector{report.of(MemoryKind::weights).bytes,
                       report.of(MemoryKind::optimizer_state).bytes};
  };
  EXPECT_THAT(with("mics_shard_size: 2"), ElementsAre(8, 16));
  EXPECT_THAT(with("zero_hpz_partition_size: 2"), ElementsAre(4 + 8, 8));
}

TEST(Estimate, RoundsAShardUp) {
  EXPECT_THAT(bytes_on(MemoryTier::device, "zero_optimization: {stage: 3}", 5),
              ElementsAre(8, 8, 0, 16));
}

TEST(Estimate, CountsTheArraysThatTheOptimizerKeeps) {
  const auto state = [](const std::string& section) {
    return bytes_on(MemoryTier::device, "optimizer: {" + section + "}", 1).back();
  };
  EXPECT_EQ(state("type: 'SGD'"), 0);
  EXPECT_EQ(state("type: 'SGD', params: {momentum: 0.9}"), 4);
  EXPECT_EQ(state("type: 'Lamb'"), 8);
  EXPECT_EQ(state("type: 'Adam', params: {amsgrad: true}"), 12);
}

TEST(Estimate, SpreadsOpaqueStateAtEveryStageAndKeepsItOffNvme) {
  const std::string lamb = "optimizer: {type: 'Lamb'}";
  EXPECT_EQ(bytes_on(MemoryTier::device, lamb).back(), 8);
  const std::string nvme = lamb + R"(, zero_optimization: {stage: 2
      offload_optimizer: {device: "nvme", nvme_path: "/swap", ratio: 0.5}})";
  EXPECT_EQ(bytes_on(MemoryTier::host, nvme).back(), 8);
  EXPECT_EQ(bytes_on(MemoryTier::nvme, nvme).back(), 0);
}

TEST(Estimate, OffloadMovesBytesToItsTier) {
  const std::string nvme = R"(bf16: {enabled: true}, zero_optimization: {stage: 3
      offload_param: {device: "cpu"}
      offload_optimizer: {device: "nvme", nvme_path: "/swap", ratio: 0.75}})";
  EXPECT_THAT(bytes_on(MemoryTier::device, nvme, 16), ElementsAre(0, 4, 4, 8));
  EXPECT_THAT(bytes_on(MemoryTier::host, nvme, 16), ElementsAre(8, 0, 0, 0));
  EXPECT_THAT(bytes_on(MemoryTier::nvme, nvme, 16), ElementsAre(0, 12, 12, 24));
}

TEST(Estimate, Fp32NeedsNoMasters) {
  const std::string cpu = "zero_optimization: {stage: 2, cpu_offload: true}";
  EXPECT_THAT(bytes_on(MemoryTier::host, cpu), ElementsAre(0, 4, 0, 8));
  EXPECT_THAT(bytes_on(MemoryTier::host, cpu, 4, MemoryTier::host), ElementsAre(16, 4, 0, 8));
}

}  // namespace
}  // namespace tessera::config
