// What the keys of a valid config mean.
#include <limits>
#include <tuple>

#include "tests/config/support.h"

namespace tessera::config {
namespace {

using testing::FieldsAre;

/// 0 leaves a size out.
Config batch_config(int64_t global, int64_t micro, int64_t accumulation) {
  Config config;
  if (global != 0) config.set("train_batch_size", global);
  if (micro != 0) config.set("train_micro_batch_size_per_gpu", micro);
  if (accumulation != 0) config.set("gradient_accumulation_steps", accumulation);
  return config;
}

std::vector<int64_t> triple(const Config& config, int ranks) {
  const Resolved result = resolve(config, {.world_size = ranks});
  const BatchSettings& batch = result.settings.batch;
  EXPECT_EQ(result.config.get<int64_t>("train_batch_size"), batch.global);
  EXPECT_EQ(result.config.get<int64_t>("train_micro_batch_size_per_gpu"), batch.micro);
  EXPECT_EQ(result.config.get<int64_t>("gradient_accumulation_steps"), batch.accumulation);
  return {batch.global, batch.micro, batch.accumulation};
}

template <class T>
T algorithm_of(const std::string& type, const std::string& params = "") {
  const auto algorithm = settings("optimizer: {type: '" + type + "', params: {" + params + "}}")
                             .optimizers.at(0)
                             .optimizer.value()
                             .algorithm;
  if constexpr (std::is_constructible_v<kernels::Rule, T>) {
    return std::get<T>(std::get<kernels::Rule>(algorithm));
  } else {
    return std::get<T>(algorithm);
  }
}

// F47
TEST(Batch, MissingSizesDeriveFromTheNumberOfRanks) {
  EXPECT_THAT(triple(batch_config(24, 3, 4), 2), ElementsAre(24, 3, 4));
  EXPECT_THAT(triple(batch_config(24, 3, 0), 2), ElementsAre(24, 3, 4));
  EXPECT_THAT(triple(batch_config(24, 0, 4), 3), ElementsAre(24, 2, 4));
  EXPECT_THAT(triple(batch_config(0, 3, 4), 5), ElementsAre(60, 3, 4));
  EXPECT_THAT(triple(batch_config(24, 0, 0), 2), ElementsAre(24, 12, 1));
  EXPECT_THAT(triple(batch_config(0, 3, 0), 2), ElementsAre(6, 3, 1));
  for (const int accumulation : {0, 4}) {
    EXPECT_THAT(error_of([&] { triple(batch_config(0, 0, accumulation), 2); }),
                HasSubstr("neither train_batch_size nor train_micro_batch_size_per_gpu"));
  }
}

// F47
TEST(Batch, AMisfitShowsAllFourNumbers) {
  EXPECT_THAT(error_of([] { triple(batch_config(12, 3, 4), 2); }),
              HasSubstr("train_batch_size 12 is not train_micro_batch_size_per_gpu 3 x "
                        "gradient_accumulation_steps 4 x 2 ranks"));
  EXPECT_THAT(error_of([] { triple(batch_config(7, 0, 0), 2); }),
              HasSubstr("7 is not train_micro_batch_size_per_gpu 3 (derived)"));
}

TEST(Batch, IsAcceptedExactlyWhenTheDivisionIsExact) {
  for (int global = 1; global <= 12; ++global) {
    for (int part = 1; part <= 4; ++part) {
      for (const Config& config : {batch_config(global, part, 0), batch_config(global, 0, part)}) {
        const bool refused = error_of([&] { triple(config, 3); }).find("fit") != std::string::npos;
        EXPECT_EQ(refused, global % (3 * part) != 0) << config.to_json();
      }
    }
  }
}

TEST(Batch, AProductPastTheLimitIsRefusedRatherThanWrapped) {
  EXPECT_THAT(error_of([] { triple(batch_config(0, 1'000'000'000, 1'000'000'000), 1 << 30); }),
              HasSubstr("makes train_batch_size larger than 1000000000"));
}

TEST(Batch, AutoIsDerivedWhereItCanBe) {
  Config config = batch_config(0, 3, 4).set("train_batch_size", "auto");
  EXPECT_THAT(triple(config, 2), ElementsAre(24, 3, 4));
  config.set("gradient_accumulation_steps", "auto");
  EXPECT_THAT(triple(config, 2), ElementsAre(6, 3, 1));
  EXPECT_EQ(resolve(config, {.allow_auto = true}).config.get("train_batch_size", ""), "auto");
  config.set("train_micro_batch_size_per_gpu", "auto");
  EXPECT_THAT(error_of([&] { triple(config, 2); }), HasSubstr("\"auto\" and cannot be derived"));
}

TEST(Settings, DefaultToClippedFp32WithoutSharding) {
  const Settings plain = settings("");
  EXPECT_EQ(plain.zero.stage, 0);
  EXPECT_EQ(plain.precision.weights, Dtype::fp32);
  EXPECT_FALSE(plain.precision.loss_scale.dynamic);
  EXPECT_FALSE(plain.force_cpu_optimizer);
  ASSERT_EQ(plain.optimizers.size(), 1);
  EXPECT_FALSE(plain.optimizers[0].optimizer);
  EXPECT_EQ(plain.optimizers[0].gradient_clipping, 1);
  EXPECT_EQ(settings("gradient_clipping: -1").optimizers[0].gradient_clipping, 0);
}

TEST(Settings, WholeFloatsAreIntegersAndHugeOnesSaturate) {
  const ZeroSettings zero = settings(R"(zero_optimization: {stage: 3.0, reduce_bucket_size: 5e8,
      allgather_bucket_size: "2e8", sub_group_size: 1e14, stage3_max_live_parameters: 1e30,
      stage3_max_reuse_distance: 9007199254740993})")
                                .zero;
  EXPECT_EQ(zero.stage, 3);
  EXPECT_EQ(zero.reduce_bucket_size, 500'000'000);
  EXPECT_EQ(zero.allgather_bucket_size, 200'000'000);
  EXPECT_EQ(zero.sub_group_size, 100'000'000'000'000);
  EXPECT_EQ(zero.max_live_parameters, std::numeric_limits<int64_t>::max());
  EXPECT_EQ(zero.max_reuse_distance, 9'007'199'254'740'993);
}

TEST(Settings, LossScalingFollowsThePrecision) {
  const auto scale = [](const char* keys) { return settings(keys).precision.loss_scale; };
  EXPECT_THAT(scale("fp16: {enabled: true}"), FieldsAre(65536, true, 1000, 2, false, 1, false));
  EXPECT_THAT(scale("fp16: {enabled: true, initial_scale_power: 32, loss_scale_window: 5\n"
                    "hysteresis: 0, consecutive_hysteresis: true, min_loss_scale: 4}"),
              FieldsAre(0x1p32, true, 5, 1, true, 4, false));
  EXPECT_THAT(scale("torch_autocast: {enabled: true, dtype: 'float16'}"),
              FieldsAre(65536, true, 2000, 1, false, 0, true));
  EXPECT_EQ(scale("fp16: {enabled: true, loss_scale: 128}").initial, 128);
  EXPECT_FALSE(scale("fp16: {enabled: true, loss_scale: 128}").dynamic);
  EXPECT_EQ(scale("fp16: {loss_scale: 128}, bf16: {enabled: true}").initial, 1);
}

TEST(Settings, OffloadHoldsOnlyFromItsStage) {
  const auto zero = [](const std::string& stage) {
    return settings("zero_optimization: {stage: " + stage + R"(, offload_param: {device: "cpu"}
        offload_optimizer: {device: "nvme", nvme_path: "/swap", pin_memory: false, ratio: 0.5}}
        aio: {block_size: 4096, queue_depth: 2, thread_count: 3, single_submit: true})")
        .zero;
  };
  EXPECT_EQ(zero("0").offload_optimizer.device, OffloadDevice::none);
  EXPECT_THAT(zero("1").offload_optimizer,
              FieldsAre(OffloadDevice::nvme, "/swap", false, 4, std::nullopt, 0.5));
  EXPECT_THAT(zero("1").aio, FieldsAre(4096, 2, 3, true, true));
  EXPECT_EQ(zero("2").offload_param.device, OffloadDevice::none);
  EXPECT_THAT(zero("3").offload_param, FieldsAre(OffloadDevice::cpu, "", true, 5, std::nullopt, 1));
}

TEST(Optimizers, HaveDeepSpeedsDefaults) {
  const auto adam = FieldsAre(1e-3, 0.9, 0.999, 1e-8, 0, true, true, false);
  EXPECT_THAT(algorithm_of<kernels::Adam>("Adam"), adam);
  EXPECT_THAT(algorithm_of<kernels::Adam>("AdamW", "torch_adam: true, adam_w_mode: false"), adam);
  EXPECT_THAT(algorithm_of<LambSettings>("Lamb"), FieldsAre(adam, false, 10, 0.01));
  EXPECT_THAT(algorithm_of<kernels::Sgd>("SGD"), FieldsAre(1e-3, 0, 0, 0, false));
  EXPECT_THAT(algorithm_of<kernels::Lion>("Lion"), FieldsAre(1e-3, 0.9, 0.999, 0));
  EXPECT_THAT(algorithm_of<kernels::Adagrad>("Adagrad"), FieldsAre(1e-2, 0, 0, 0, 1e-10));
  EXPECT_THAT(algorithm_of<kernels::RmsProp>("RMSprop"), FieldsAre(1e-2, 0.99, 1e-8, 0, 0, false));
  EXPECT_THAT(
      algorithm_of<MuonSettings>("Muon"),
      FieldsAre(0.02, 0.95, FieldsAre(3e-4, 0.9, 0.95, 1e-10, 0, true, true, false), std::nullopt));
}

TEST(Optimizers, TakeEveryParam) {
  EXPECT_THAT(algorithm_of<kernels::Adam>("Adam", R"(lr: 0, betas: [0.1, 0.2], eps: 3,
      weight_decay: 4, adam_w_mode: false, bias_correction: false, amsgrad: true)"),
              FieldsAre(0, 0.1, 0.2, 3, 4, false, false, true));
  EXPECT_THAT(
      algorithm_of<kernels::Sgd>("SGD", "lr: 1, momentum: 2, dampening: 3, weight_decay: 4"),
      FieldsAre(1, 2, 3, 4, false));
  EXPECT_THAT(algorithm_of<kernels::Lion>("Lion", "lr: 1, betas: [0.2, 0.3], weight_decay: 4"),
              FieldsAre(1, 0.2, 0.3, 4));
  EXPECT_THAT(algorithm_of<kernels::Adagrad>("Adagrad", R"(lr: 1, lr_decay: 2, weight_decay: 3,
      initial_accumulator_value: 4, eps: 5)"),
              FieldsAre(1, 2, 3, 4, 5));
  EXPECT_THAT(algorithm_of<kernels::RmsProp>("RMSprop", R"(lr: 1, alpha: 0.2, eps: 3,
      weight_decay: 4, momentum: 5, centered: true)"),
              FieldsAre(1, 0.2, 3, 4, 5, true));
  const auto muon = algorithm_of<MuonSettings>("Muon", "lr: 1, adam_lr: 2, ns_method: 'standard'");
  EXPECT_EQ(std::tuple(muon.lr, muon.adam.lr), std::tuple(1, 2));
  EXPECT_FALSE(algorithm_of<MuonSettings>("Muon", "adam_w_mode: false").adam.decoupled_decay);
}

TEST(Optimizers, AreEachDeclaredToTreatTensorsOnTheirOwn) {
  const auto declared = [](const std::string& keys) {
    const Settings all = settings("tessera: {" + keys + "}");
    return std::pair(all.optimizers.at(0).per_tensor, all.optimizers.at(1).per_tensor);
  };
  EXPECT_EQ(declared("per_tensor_optimizer: true, optimizers: {a: {}}"), std::pair(true, false));
  EXPECT_EQ(declared("optimizers: {a: {per_tensor_optimizer: true}}"), std::pair(false, true));
}

TEST(Optimizers, EachHasItsOwnParametersScheduleAndClipping) {
  const Settings all = settings(R"(gradient_clipping: 5
      tessera: {
        param_groups: [{kinds: ["bias", "norm"], decay_mult: 0}, {match: "head.*", lr: 2}]
        freeze: [{match: "embed.*", until: 1e2}, {match: ["a", "b"]}]
        optimizers: {
          gates: {match: "gate*", optimizer: {type: "SGD"}, scheduler: {type: "WarmupLR"}}
          duals: {match: "dual*", maximize: true, gradient_clipping: 0, param_groups: [{lr: 3}]}}})");
  using testing::SizeIs;
  const auto none = testing::IsFalse();
  const auto some = testing::IsTrue();
  const auto groups =
      ElementsAre(FieldsAre(IsEmpty(), ElementsAre("bias", "norm"), none, none, 1, 0),
                  FieldsAre(ElementsAre("head.*"), IsEmpty(), 2, none, 1, 1));
  EXPECT_THAT(
      all.optimizers,
      ElementsAre(FieldsAre("", IsEmpty(), none, none, groups, 5, false, false),
                  FieldsAre("gates", ElementsAre("gate*"), some, some, IsEmpty(), 5, false, false),
                  FieldsAre("duals", ElementsAre("dual*"), none, none, SizeIs(1), 0, true, false)));
  EXPECT_THAT(all.freeze, ElementsAre(FieldsAre(ElementsAre("embed.*"), 100),
                                      FieldsAre(ElementsAre("a", "b"), none)));
}

}  // namespace
}  // namespace tessera::config
