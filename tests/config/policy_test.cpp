// What is accepted, remarked on and refused.
#include "tests/config/support.h"

namespace tessera::config {
namespace {

// F46
TEST(UnknownKeys, AreErrorsInStrictSectionsAndWarningsElsewhere) {
  const std::string top =
      "line 1: gradient_cliping: unknown key; the nearest known one is "
      "gradient_clipping";
  EXPECT_EQ(remarks("gradient_cliping: 2"), "warning: " + top + '\n');
  EXPECT_EQ(refusal("gradient_cliping: 2", {.strict = true}), top);
  EXPECT_EQ(refusal("zero_optimization: {\noffload_optimizer: {\npin_memroy: true}}"),
            "line 3: zero_optimization.offload_optimizer.pin_memroy: unknown key; the nearest "
            "known one is pin_memory");
  for (const std::string loose : {"aio", "checkpoint", "data_types", "activation_checkpointing",
                                  "torch_autocast", "flops_profiler"}) {
    EXPECT_THAT(remarks(loose + ": {x: 1}"), StartsWith("warning: line 1: " + loose + ".x: "));
  }
  for (const std::string strict : {"fp16", "bf16", "tensorboard", "csv_monitor", "wandb", "comet",
                                   "hybrid_engine", "tessera"}) {
    EXPECT_THAT(refusal(strict + ": {x: 1}"), StartsWith("line 1: " + strict + ".x: unknown key"));
  }
}

// F46
TEST(IdleKeys, ShareOneNoticeThatStrictLetsPass) {
  EXPECT_EQ(remarks(R"(zero_optimization: {stage: 2, round_robin_gradients: true,
                                           stage3_max_live_parameters: 1e9}
                       sparse_gradients: true, aio: {queue_depth: 16})",
                    {.strict = true}),
            "notice: these config keys have no effect: zero_optimization.round_robin_gradients, "
            "sparse_gradients, aio.queue_depth, zero_optimization.stage3_max_live_parameters\n");
}

TEST(IdleKeys, AtTheirDefaultGetNoRemark) {
  EXPECT_EQ(remarks(R"(zero_optimization: {reduce_scatter: true, zero_quantized_weights: false}
      amp: {enabled: false, opt_level: "O1"}, tensorboard: {enabled: false, job_name: "x"}
      compression_training: {weight_quantization: {shared_parameters: {enabled: false}}}
      sequence_parallel_size: 1, sparse_attention: null, zero_allow_untested_optimizer: true)"),
            "");
}

TEST(UnknownKeys, InTheWrongSectionAreShownTheRightOne) {
  EXPECT_THAT(refusal("bf16: {loss_scale: 0}"), HasSubstr("belongs in fp16"));
  EXPECT_THAT(remarks("stage: 2"), HasSubstr("belongs in zero_optimization"));
  EXPECT_THAT(refusal("fp16: {gradient_clipping: 1}"), HasSubstr("belongs in the top level"));
}

TEST(UnknownKeys, AreCountedRatherThanListedInAFileOfAnotherKind) {
  std::string vocabulary;
  for (int i = 0; i < 10'000; ++i) vocabulary += "word" + std::to_string(i) + ": 0\n";
  EXPECT_EQ(resolved(vocabulary).remarks.size(), 21);
  EXPECT_THAT(remarks(vocabulary), HasSubstr("10000 keys are unknown"));
}

TEST(Errors, ComeAllAtOnceInTheOrderOfTheFile) {
  const test::Scratch scratch;
  const std::string file = scratch.put("ds.json", R"({
    "zero_optimization": {"stage": 4},
    "trian_batch_size": 8,
    "train_micro_batch_size_per_gpu": 1.5,
    "scheduler": {"type": "StepLR"},
    "optimizer": {"type": "Adam", "params": {
      "betas": [0.9, 1]}}})");
  EXPECT_EQ(
      error_of([&] { resolve(Config::from_file(file), {}); }),
      file + ":2: zero_optimization.stage: expected an integer from 0 to 3, but found 4\n" + file +
          ":3: trian_batch_size: warning: unknown key; the nearest known one is " +
          "train_batch_size\n" + file + ":4: train_micro_batch_size_per_gpu: expected an " +
          "integer from 1 to 1000000000, but found 1.5\n" + file +
          ":5: scheduler.params.step_size: is missing; it takes an integer of at least 1\n" + file +
          ":7: optimizer.params.betas: expected a list of two numbers of at least 0 and below 1, " +
          "but found [0.9, 1]");
}

TEST(Errors, AValueSetInCodeIsNotBlamedOnTheFile) {
  auto config = Config::from_string("train_batch_size: 1\nzero_optimization: {stage: 1}");
  EXPECT_THAT(error_of([&] { resolve(config.set("zero_optimization.stage", 9), {}); }),
              StartsWith("zero_optimization.stage: expected"));
}

TEST(Errors, QuoteHostileTextOnOneShortLine) {
  const std::string message = refusal("fp16: {'\\u001b\\n" + std::string(9000, 'x') + "': 1}");
  EXPECT_THAT(message, AllOf(HasSubstr("fp16.\\u001b\\u000axxx"), Not(HasSubstr("\n"))));
  EXPECT_LT(message.size(), 200);
}

TEST(Refusals, NameTheKeyAndTheCause) {
  const Case cases[] = {
      {"amp: {enabled: true}", "amp: is not supported: tessera has no Apex AMP"},
      {"curriculum_learning: {enabled: true}", "curriculum_learning: is not supported"},
      {"compression_training: {a: {b: {enabled: true}}}", "compression_training: is not supp"},
      {"sparse_attention: {mode: 'fixed'}", "sparse_attention: is not supported"},
      {"tensor_parallel: {autotp_size: 2}", "autotp_size: is not supported"},
      {"zero_optimization: {zero_quantized_gradients: true}", "gradients: is not supported"},
      {"fp16: {enabled: true}, bf16: {enabled: true}", "bf16.enabled: fp16 is enabled too"},
      {"fp16: {enabled: true, loss_scale_window: 0}", "window: must be above 0"},
      {"fp16: {loss_scale: -1}", "loss_scale: expected a number of at least 0"},
      {"tessera: {master_bits: 8}", "master_bits: expected one of 32, 24, 16"},
      {"tessera: {master_bits: 24}", "master_bits: needs 16-bit weights"},
      {"bf16: {enabled: true, bf16_optimizer_states: true}, tessera: {moment_bits: 8}",
       "bf16_optimizer_states: means 16 bits, and tessera.moment_bits is 8"},
      {"tessera: {moment_bits: 8}, optimizer: {type: 'RMSprop'}",
       "tessera.moment_bits 8 cannot work with this RMSprop"},
      {"bf16: {enabled: true}, tessera: {master_bits: 24}, optimizer: {type: 'Lamb'}",
       "tessera.master_bits 24 cannot work with this Lamb"},
      {"fp16: true", "fp16: expected a section in braces"},
      {"data_types: {param_dtype: 'bf16'}", "param_dtype: disagrees with fp16.enabled"},
      {"torch_autocast: {enabled: true, dtype: 'fp32'}", "dtype: must be bf16 or fp16"},
      {"zero_optimization: {offload_param: {device: 'CPU'}}", R"(one of "none", "cpu", "nvme")"},
      {"zero_optimization: {stage: 3, offload_param: {device: 'nvme'}}",
       "set zero_optimization.offload_param.nvme_path"},
      {"aio: {queue_depth: 1e12}", "queue_depth: expected an integer from 1 to 1000000"},
      {"gradient_allreduce_op: sum,", "a string without quotes runs to the end of its line"},
      {"optimizer: {type: 'OneBitAdam'}", "OneBitAdam is not supported: tessera has no 1-bit"},
      {"optimizer: {type: 'AdanW'}", "unknown optimizer \"AdanW\"; the nearest known one is AdamW"},
      {"optimizer: 'Adam'", "optimizer: expected a section in braces"},
      {"optimizer: {type: 'Adam', params: {max_grad_norm: 1}}", "gradient_clipping takes its"},
      {"optimizer: {type: 'Adam', params: {momentum: 0.9}}", "params.momentum: unknown key"},
      {"optimizer: {type: 'SGD', params: {nesterov: true}}", "needs a momentum above 0"},
      {"optimizer: {type: 'Lamb', params: {min_coeff: 11}}", "must not exceed max_coeff"},
      {"scheduler: {type: 'warmuplr'}", "the nearest known one is WarmupLR"},
      {"scheduler: {type: 'WarmupLR', params: {warmup_num_steps: 0}}", "integer of at least 1"},
      {"scheduler: {type: 'WarmupLR', params: {warmup_type: 'cos'}}", R"(one of "log", "linear")"},
      {"scheduler: {type: 'WarmupLR', params: {warmup_min_lr: [0], warmup_max_lr: [1, 2]}}",
       "warmup_max_lr: differs in length from scheduler.params.warmup_min_lr"},
      {"scheduler: {type: 'OneCycle', params: {cycle_max_mom: 1}}", "cycle_max_mom: expected"},
      {"tessera: {freeze: [{until: 3}]}", "tessera.freeze.0.match: is missing"},
      {"tessera: {param_groups: [{kinds: 'biases'}]}", "tessera.param_groups.0.kinds: expected"},
      {"tessera: {optimizers: {'': {}}}", "an entry has an empty name"},
  };
  for (const auto& [keys, cause] : cases) EXPECT_THAT(refusal(keys), HasSubstr(cause));
}

TEST(Remarks, SayWhatGivesWayOrLooksWrong) {
  const Case cases[] = {
      {"zero_optimization: {cpu_offload: true}", "device: has no effect at stage 0"},
      {"zero_optimization: {stage: 2, offload_param: {device: 'cpu'}}", "it needs stage 3"},
      {"optimizer: {params: {lr: 1}}", "optimizer: has no type, so it is ignored"},
      {"optimizer: {type: 'Muon', params: {x: 1}}", "warning: line 1: optimizer.params.x"},
      {"hybrid_engine: {enabled: true, enable_cuda_graph: true}", "notice: "},
      {"optimizer: {type: 'Adagrad', params: {amsgrad: true}}", "notice: "},
      {"steps_per_print: 'inf'", "warning: line 1: steps_per_print: expected a number"},
      {"scheduler: {type: 'WarmupDecayLR', params: {total_num_steps: 5}}", "ends before the 1000"},
  };
  for (const auto& [keys, remark] : cases) EXPECT_THAT(remarks(keys), HasSubstr(remark));
}

TEST(OldSpellings, ResolveLikeTheCurrentOnes) {
  const Case cases[] = {
      {"bfloat16: {enabled: true}", "bf16: {enabled: true}"},
      {"bfloat16: {enabled: true}, bf16: {enabled: false}", ""},
      {"zero_optimization: false", ""},
      {"zero_optimization: true, allgather_size: 7",
       "zero_optimization: {stage: 1, allgather_bucket_size: 7}"},
      {"zero_optimization: {stage: 3, cpu_offload: true, cpu_offload_param: false}",
       "zero_optimization: {stage: 3, offload_optimizer: {device: 'cpu'}}"},
      {"zero_optimization: {max_reuse_distance: 7, stage3_gather_fp16_weights_on_model_save: 1}",
       "zero_optimization: {stage3_max_reuse_distance: 7\n"
       "stage3_gather_16bit_weights_on_model_save: true}"},
      {"aio: {thread_count: 3}", "aio: {intra_op_parallelism: 3}"},
      {"data_types: {grad_accum_dtype: 'torch.half'}", "data_types: {grad_accum_dtype: 'fp16'}"},
      {"optimizer: {type: 'adamw'}, communication_data_type: 'BF16'",
       "optimizer: {type: 'AdamW'}, communication_data_type: 'bf16'"},
      {"fp16: {enabled: 'True', hysteresis: '3'}", "fp16: {enabled: true, hysteresis: 3.0}"},
  };
  for (const auto& [old, current] : cases) {
    EXPECT_EQ(resolved(old).config.to_json(), resolved(current).config.to_json()) << old;
  }
}

TEST(OldSpellings, AreRefusedBesideTheCurrentOnes) {
  EXPECT_THAT(refusal("zero_optimization: {cpu_offload: true, offload_optimizer: {}}"),
              HasSubstr("cpu_offload: repeats zero_optimization.offload_optimizer"));
  EXPECT_THAT(refusal("zero_optimization: {max_reuse_distance: 1, stage3_max_reuse_distance: 1}"),
              HasSubstr("repeats zero_optimization.stage3_max_reuse_distance"));
}

TEST(Auto, OnATuningKeyIsTheDefault) {
  const ZeroSettings zero = settings(R"(zero_optimization: {stage: 3, reduce_bucket_size: "auto",
      stage3_param_persistence_threshold: "auto", offload_param: "auto"})")
                                .zero;
  EXPECT_EQ(zero.reduce_bucket_size, std::nullopt);
  EXPECT_EQ(zero.param_persistence_threshold, 100'000);
  EXPECT_EQ(zero.offload_param.device, OffloadDevice::none);
}

TEST(Auto, ThatChangesTheMathsMustBeFilledUnlessOnlyChecked) {
  const Case cases[] = {
      {"bf16: {enabled: 'auto'}", "bf16.enabled"},
      {"fp16: {enabled: true, loss_scale: 'auto'}", "fp16.loss_scale"},
      {"gradient_clipping: 'auto'", "gradient_clipping"},
      {"optimizer: {type: 'auto'}", "optimizer.type"},
      {"optimizer: {type: 'Adam', params: {betas: 'auto'}}", "optimizer.params.betas"},
      {"scheduler: {type: 'WarmupDecayLR', params: {total_num_steps: 'auto'}}",
       "scheduler.params.total_num_steps"}};
  for (const auto& [keys, path] : cases) {
    EXPECT_THAT(refusal(keys),
                AllOf(StartsWith("line 1: " + path + ": is \"auto\""), Not(HasSubstr("\n"))));
    EXPECT_EQ(resolved(keys, {.allow_auto = true}).config.get<std::string>(path), "auto");
  }
}

TEST(Auto, NeedsNoValueInASectionThatIsOff) {
  EXPECT_EQ(remarks("fp16: {enabled: false, loss_scale: 'auto'}, torch_autocast: {dtype: 'auto'}"),
            "");
}

TEST(Ownership, ASectionGivesWayToCodeWhateverItHolds) {
  const std::string keys =
      "optimizer: {type: 'Ranger', params: {lr: 'auto'}}, scheduler: {type: 'WarmupLR'}";
  const ResolveOptions options{.optimizers_from_code = {""}};
  const OptimizerConfig main = resolved(keys, options).settings.optimizers.at(0);
  EXPECT_FALSE(main.optimizer);
  EXPECT_TRUE(main.scheduler);
  EXPECT_EQ(remarks(keys, options),
            "notice: line 1: optimizer: gives way to the optimizer passed in code\n");
}

TEST(Ownership, ARegisteredNameWinsAndGetsItsParamsUntouched) {
  const ResolveOptions options{.registered_optimizers = {"Lion", "Ranger"}};
  const auto optimizer = resolved("optimizer: {type: 'Lion', params: {k: 6}}", options)
                             .settings.optimizers.at(0)
                             .optimizer.value();
  EXPECT_EQ(std::get<RegisteredSettings>(optimizer.algorithm).params, "{\n  \"k\": 6\n}");
  EXPECT_THAT(refusal("optimizer: {type: 'Rangr'}", options), HasSubstr("one is Ranger"));
  EXPECT_THAT(refusal("optimizer: {type: 'Ranger', params: {k: [1, 'auto']}}", options),
              HasSubstr("optimizer.params.k.1: is \"auto\""));
}

}  // namespace
}  // namespace tessera::config
