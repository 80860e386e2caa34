// The keys of a config. Those of optimizers and schedulers are in algorithm_keys.cpp.
#include "engine/config/key.h"

namespace tessera::config {
namespace declare {
namespace {

Key batch_size(const char* name, const char* help) {
  return integer(name, help).at_least(1).at_most(1e9).tuning();
}

/// Of buffers, requests or threads.
Key small_count(const char* name, const char* help, int least, int fallback) {
  return integer(name, help).at_least(least).at_most(1e6).otherwise(fallback).tuning();
}

Key element_count(const char* name, const char* help = "") {
  return integer(name, help).at_least(0).tuning();
}

/// Its "stage3_" may be left out.
Key stage3(const Key& unprefixed) {
  std::vector<std::string> old_names = unprefixed.spellings();
  return unprefixed.with(&Key::name, "stage3_" + unprefixed.name).also(std::move(old_names));
}

Key dtype(const char* name, const char* help) {
  return text(name, help)
      .among({{"fp32", {"float32", "float", "torch.float32", "torch.float"}},
              {"bf16", {"bfloat16", "torch.bfloat16"}},
              {"fp16", {"float16", "half", "torch.float16", "torch.half"}}});
}

Key unread(const char* name) { return key(Type::anything, name).harmless(); }

Key lacking(const char* name, const char* what) {
  return key(Type::feature, name, what).unsupported();
}

Key monitor(const char* name, std::initializer_list<const char*> details) {
  Key declared = section(name, "", {flag("enabled", false).idle()});
  for (const char* detail : details) declared.children.push_back(unread(detail));
  return declared.idle();
}

Key file_monitor(const char* name, const char* help) {
  return section(name, help,
                 {flag("enabled", false).tuning(),
                  text("output_path", "Unset, the working folder.").tuning().lenient(),
                  text("job_name", "The folder in it that gets the files.")
                      .otherwise("DeepSpeedJobName")
                      .tuning()
                      .lenient()})
      .strict()
      .tuning();
}

Key fp16_key() {
  return section(
      "fp16", "Training in fp16, with master weights and loss scaling.",
      {flag("enabled", false),
       number("loss_scale", "A fixed scale, or 0 for a dynamic one.").at_least(0).otherwise(0),
       integer("initial_scale_power", "A dynamic scale starts at 2 to this power.")
           .at_least(-126)
           .at_most(127)
           .otherwise(16),
       integer("loss_scale_window", "Clean updates after which it doubles.").otherwise(1000),
       integer("hysteresis", "Overflows after which it halves.").otherwise(2),
       flag("consecutive_hysteresis", false, "Whether a clean update restarts that count."),
       number("min_loss_scale", "The lowest dynamic scale.").otherwise(1),
       flag("auto_cast", false, "Casts the floating-point inputs of `forward` to fp16."),
       flag("fp16_master_weights_and_grads", false,
            "Means 16 for `tessera.master_bits`, and fp16 for `data_types.grad_accum_dtype`.")});
}

Key bf16_key() {
  return section(
      "bf16", "Training in bf16, with master weights.",
      {flag("enabled", false), flag("check_grad_overflow", true).idle(),
       flag("immediate_grad_update", false).harmless(),
       flag("bf16_master_weights_and_grads", false,
            "Means 16 for `tessera.master_bits`, and bf16 for `data_types.grad_accum_dtype`."),
       flag("bf16_optimizer_states", false, "Means 16 for `tessera.moment_bits`.")});
}

Key offload(const char* name, const char* help, int buffers, const std::vector<Key>& own) {
  Key declared = section(
      name, help,
      {text("device", "Where it rests.").among({{"none"}, {"cpu"}, {"nvme"}}).otherwise("none"),
       text("nvme_path", "The folder for swap files."),
       flag("pin_memory", true, "Locks host buffers in memory.").tuning(),
       small_count("buffer_count", "Buffers for transfers.", 0, buffers)});
  declared.children.insert(declared.children.end(), own.begin(), own.end());
  return declared.strict().tuning();
}

Key zero_key() {
  constexpr const char* kQuantized = "tessera has no quantized communication (ZeRO++)";
  return section(
      "zero_optimization", "Sharding and offload. Sizes count elements and are upper limits.",
      {integer("stage", "1 shards optimizer state, 2 also gradients, 3 also weights.")
           .at_least(0)
           .at_most(3)
           .otherwise(0),
       offload(
           "offload_optimizer",
           "Offload of masters and optimizer state, from stage 1. Formerly `cpu_offload`.", 4,
           {number("ratio", "The share that is offloaded.")
                .at_least(0)
                .at_most(1)
                .otherwise(1)
                .tuning(),
            flag("pipeline_read", false).harmless(), flag("pipeline_write", false).harmless(),
            flag("fast_init", false).harmless(),
            flag("super_offload", false, "Turns on `tessera.overlap_update`, unless that is set.")
                .tuning(),
            number("cpuadam_cores_perc").otherwise(0.8).idle()}),
       offload("offload_param", "Offload of weights, at stage 3. Formerly `cpu_offload_param`.", 5,
               {element_count("buffer_size", "The size of one buffer."),
                element_count("max_in_cpu").otherwise(1'000'000'000).idle()}),
       flag("overlap_comm", true, "Communicates while computing.").tuning(),
       element_count("reduce_bucket_size", "Gradients reduced at once."),
       element_count("allgather_bucket_size", "Weights gathered at once."),
       element_count("sub_group_size", "Parameters updated at once."),
       stage3(element_count("prefetch_bucket_size", "Weights gathered ahead of their use.")),
       stage3(element_count("max_live_parameters", "Weights that are gathered at any time.")),
       stage3(element_count("max_reuse_distance", "Weights stay gathered if reused within this.")),
       stage3(element_count("param_persistence_threshold", "Smaller parameters stay gathered.")
                  .otherwise(100'000)),
       stage3(element_count("model_persistence_threshold", "The total that may stay so.")),
       stage3(flag("gather_16bit_weights_on_model_save", false)
                  .also({"stage3_gather_fp16_weights_on_model_save"})
                  .harmless()),
       stage3(element_count("module_granularity_threshold").otherwise(0).idle()),
       stage3(flag("use_all_reduce_for_fetch_params", false).idle()),
       stage3(flag("allgather_sequential", false).idle()),
       // Valid values of these two are rewritten before validation; see spellings.h.
       flag("cpu_offload", false).harmless(), flag("cpu_offload_param", false).harmless(),
       flag("cpu_offload_use_pin_memory", false).harmless(),
       flag("contiguous_gradients", true).idle(), flag("reduce_scatter", true).idle(),
       flag("use_multi_rank_bucket_allreduce", true).idle(),
       flag("allgather_partitions", true).idle(), flag("round_robin_gradients", false).idle(),
       flag("ignore_unused_parameters", true).idle(), flag("elastic_checkpoint", false).harmless(),
       integer("zero_hpz_partition_size",
               "At stage 3, backward gathers weights from groups of so many ranks.")
           .at_least(0)
           .otherwise(1)
           .tuning(),
       integer("mics_shard_size", "The same as `tessera.shard_size`, if it is positive.")
           .otherwise(-1)
           .tuning(),
       flag("mics_hierarchical_params_gather", false).harmless(),
       flag("memory_efficient_linear", true).idle(), flag("override_module_apply", true).idle(),
       flag("pipeline_loading_checkpoint", false).idle(),
       flag("log_trace_cache_warnings", false).idle(),
       flag("enable_sanity_checks", false).harmless(),
       flag("save_muon_momentum_buffer_in_memory", false).idle(),
       key(Type::anything, "leaf_module").idle(),
       flag("load_from_fp32_weights", true, "tessera always restores the fp32 masters")
           .unsupported(),
       flag("legacy_stage1", false, "DeepSpeed has dropped it too").unsupported(),
       flag("zero_quantized_weights", false, kQuantized).unsupported(),
       flag("zero_quantized_nontrainable_weights", false, kQuantized).unsupported(),
       flag("zero_quantized_gradients", false, kQuantized).unsupported(),
       key(Type::anything, "zeropp_loco_param", kQuantized).unsupported(),
       key(Type::anything, "zenflow", "tessera has no selective updates").unsupported()});
}

Key aio_key() {
  return section(
      "aio", "Reading and writing the swap files of NVMe offload.",
      {integer("block_size", "Bytes in one request.").at_least(1).otherwise(1 << 20).tuning(),
       small_count("queue_depth", "Requests in flight.", 1, 8),
       small_count("intra_op_parallelism", "Threads.", 1, 1).also({"thread_count"}),
       flag("single_submit", false, "Submits requests one by one.").tuning(),
       flag("overlap_events", true, "Submits more before earlier ones complete.").tuning(),
       flag("use_gds", false).idle()});
}

Key patterns(const char* name, const char* help) { return key(Type::texts, name, help); }

Key param_groups_key() {
  return section("param_groups", "Rules that give parameters their own rate and decay.",
                 {patterns("match", "Patterns of parameter names."),
                  key(Type::texts, "kinds", "Kinds of parameter.")
                      .among({{"bias"}, {"norm"}, {"embedding"}}),
                  number("lr", "Replaces the optimizer's rate.").at_least(0),
                  number("weight_decay", "Replaces the optimizer's decay.").at_least(0),
                  number("lr_mult", "Multiplies the rate, under any schedule.")
                      .at_least(0)
                      .otherwise(1),
                  number("decay_mult", "Multiplies the decay.").at_least(0).otherwise(1)})
      .with(&Key::type, Type::sections)
      .strict();
}

Key per_tensor_key() {
  return flag("per_tensor_optimizer", false,
              "Declares that your own optimizer treats each tensor on its own, so that the ranks "
              "share its work.");
}

Key tessera_key() {
  return section(
      "tessera", "tessera's own keys, which DeepSpeed ignores.",
      {integer("unit_size", "The most elements that are sharded and moved as one unit.")
           .at_least(1)
           .tuning(),
       integer("shard_size",
               "Shards within groups of so many ranks, or within each machine, and replicates "
               "across them. Unset, over all ranks.")
           .at_least(1)
           .or_word("node")
           .tuning(),
       patterns("units", "Patterns of modules that each form one unit.").tuning(),
       key(Type::flag, "overlap_update",
           "Runs the offloaded update beside the next forward. Unset, it is on at stage 3 and in "
           "`tessera train`.")
           .tuning(),
       text("placement",
            "`auto` chooses what to offload. `manual` leaves that to the offload keys.")
           .among({{"manual"}, {"auto"}})
           .otherwise("manual")
           .tuning(),
       number("spare_device_memory", "The share of the GPU that automatic placement leaves free.")
           .at_least(0)
           .at_most(1)
           .otherwise(0.02)
           .tuning(),
       integer("master_bits", "The bits of the master of a 16-bit weight. Unset, 32.")
           .among({{"32"}, {"24"}, {"16"}}),
       integer("moment_bits", "The bits of each of an optimizer's moments. Unset, 32.")
           .among({{"32"}, {"16"}, {"8"}}),
       integer("rounding_seed", "Decides the stochastic rounding of masters and moments.")
           .at_least(0)
           .otherwise(0),
       param_groups_key(), per_tensor_key(),
       section(
           "optimizers", "Further optimizers, by name.",
           {patterns("match", "Patterns of the names of its parameters."), optimizer_key(),
            scheduler_key(),
            number("gradient_clipping", "For its own gradients. Unset, the top level's."),
            flag("maximize", false, "Ascends the gradient."), param_groups_key(), per_tensor_key()})
           .with(&Key::type, Type::named)
           .strict(),
       section("freeze", "Parameters that do not train, or not yet.",
               {patterns("match", "Patterns of parameter names.").needed(),
                integer("until", "The update at which they thaw. Unset, never.").at_least(0)})
           .with(&Key::type, Type::sections)
           .strict(),
       integer("max_skipped_steps", "Updates skipped in a row before training fails.")
           .at_least(1)
           .otherwise(100)
           .tuning(),
       flag("activation_checkpointing", false, "Recomputes activations in backward.").tuning(),
       flag("recycle_memory", true, "On the CPU, reuses the memory of activations and gradients.")
           .tuning(),
       flag("synchronous", false, "Turns off all overlap, for debugging.").tuning(),
       text("trace", "A file that receives a timeline of the engine's work.").tuning()});
}

std::vector<Key> training_keys() {
  return {
      batch_size("train_batch_size", "Samples in one update, over all ranks."),
      batch_size("train_micro_batch_size_per_gpu", "Samples in one forward pass of one rank."),
      batch_size("gradient_accumulation_steps", "Micro-batches in one update."),
      flag("managed_gradient_accumulation", true, "If false, every `step` is an update."),
      number("gradient_clipping", "The limit on the global gradient norm; 0 or less is off.")
          .otherwise(1),
      text("gradient_allreduce_op", "How gradients are combined over ranks.")
          .among({{"mean"}, {"sum"}})
          .in_any_case()
          .otherwise("mean"),
      dtype("communication_data_type",
            "The dtype in which gradients travel within a node, or between nodes of one rank each.")
          .in_any_case(),
      key(Type::flag, "zero_force_ds_cpu_optimizer",
          "If true, refuses an optimizer passed in code under offload.")
          .tuning(),
      number("steps_per_print", "Logs a line after every so many updates. Unset, none.")
          .tuning()
          .lenient(),
      flag("wall_clock_breakdown", false, "Times forward, backward and step.").tuning().lenient(),
      optimizer_key(),
      scheduler_key(),
      fp16_key().strict(),
      bf16_key().strict().also({"bfloat16"}),
      section("torch_autocast", "Runs `forward` under autocast.",
              {flag("enabled", false), dtype("dtype", "bf16 or fp16. Unset, bf16."),
               key(Type::anything, "lower_precision_safe_modules").idle()}),
      section("data_types", "Dtypes other than the weights'.",
              {dtype("grad_accum_dtype", "The dtype in which gradients add up. Unset, fp32."),
               dtype("param_dtype", "Must agree with `fp16` and `bf16`."),
               dtype("buffer_dtype", "Unset, buffers keep their dtype.")}),
      zero_key().strict(),
      aio_key(),
      section("activation_checkpointing", "How recomputation works. It turns nothing on.",
              {flag("cpu_checkpointing", false, "Keeps the saved inputs on the host.").tuning(),
               flag("partition_activations", false).idle(),
               flag("contiguous_memory_optimization", false).idle(),
               flag("synchronize_checkpoint_boundary", false).idle(), flag("profile", false).idle(),
               integer("number_checkpoints").idle()}),
      file_monitor("csv_monitor", "Writes each curve to a CSV file."),
      file_monitor("tensorboard", "Writes the curves to a TensorBoard event file."),
      tessera_key().strict()};
}

std::vector<Key> hint_keys() {
  return {
      unread("$schema"),
      flag("zero_allow_untested_optimizer", false).harmless(),
      integer("allgather_size").idle(),
      flag("prescale_gradients", false).idle(),
      number("gradient_predivide_factor").otherwise(1).idle(),
      flag("sparse_gradients", false).idle(),
      flag("disable_allgather", false).idle(),
      flag("graph_harvesting", false).idle(),
      flag("dataloader_drop_last", false).idle(),
      integer("vocabulary_size").idle(),
      flag("memory_breakdown", false).idle(),
      flag("dump_state", false).idle(),
      key(Type::anything, "log_level").idle(),
      integer("data_parallel_size").idle(),
      unread("seq_parallel_communication_data_type"),
      flag("use_data_before_expert_parallelism", false).idle(),
      section("checkpoint", "",
              {unread("tag_validation"), flag("load_universal", false).harmless(),
               flag("use_node_local_storage", false).idle(),
               flag("checkpoint_serialization", true).idle(), key(Type::anything, "writer").idle(),
               key(Type::anything, "parallel_write").idle()})
          .idle(),
      section("timers", "", {monitor("throughput", {"synchronized"}).strict()}).idle(),
      monitor("wandb", {"group", "team", "project"}).strict(),
      monitor("comet", {"samples_log_interval", "project", "workspace", "api_key",
                        "experiment_name", "experiment_key", "online", "mode"})
          .strict(),
      monitor("comms_logger", {"verbose", "prof_all", "prof_ops", "debug"}),
      monitor("flops_profiler", {"profile_step", "recompute_fwd_factor", "module_depth",
                                 "top_modules", "detailed", "output_file"}),
      monitor("hybrid_engine", {"max_out_tokens", "inference_tp_size", "release_inference_cache",
                                "pin_parameters", "tp_gather_partition_size", "enable_cuda_graph"})
          .strict(),
      key(Type::feature, "autotuning").idle(),
      key(Type::feature, "nebula").idle(),
      key(Type::anything, "datastates_ckpt").idle(),
      key(Type::anything, "compile").idle(),
      key(Type::anything, "pipeline").idle()};
}

std::vector<Key> refused_keys() {
  constexpr const char* kTensorParallel = "tessera has no tensor parallelism";
  constexpr const char* kExpertParallel = "tessera has no expert parallelism";
  const auto degree = [](const char* name, const char* what) {
    return integer(name, what).otherwise(1).unsupported();
  };
  return {
      lacking("amp", "tessera has no Apex AMP, but fp16, bf16 and torch_autocast"),
      lacking("elasticity", "tessera does not choose batch sizes"),
      lacking("compression_training", "tessera has no compression"),
      lacking("quantize_training", "tessera has no quantized training"),
      lacking("eigenvalue", "tessera has no quantized training"),
      lacking("progressive_layer_drop", "tessera does not drop layers"),
      lacking("curriculum_learning", "tessera has no curriculum learning"),
      lacking("data_efficiency", "tessera has no curriculum learning or token dropping"),
      key(Type::anything, "weight_quantization", "tessera has no quantized weights").unsupported(),
      key(Type::anything, "sparse_attention", "tessera has no sparse attention").unsupported(),
      degree("sequence_parallel_size", "tessera has no sequence parallelism"),
      section("tensor_parallel", "",
              {degree("autotp_size", kTensorParallel),
               section("tp", "", {degree("tp_size", kTensorParallel)}).open().idle()})
          .open()
          .idle(),
      section("expert_parallel", "", {flag("enabled", false, kExpertParallel).unsupported()})
          .open()
          .idle()};
}

}  // namespace
}  // namespace declare

const Key& root_key() {
  static const Key kRoot = [] {
    Key root = declare::section("", "", declare::training_keys());
    for (const auto& more : {declare::hint_keys(), declare::refused_keys()}) {
      root.children.insert(root.children.end(), more.begin(), more.end());
    }
    return root;
  }();
  return kRoot;
}

}  // namespace tessera::config
