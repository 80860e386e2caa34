#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/config/schedule.h"
#include "kernels/rules.h"

// A config, validated and typed. Sizes count elements, as DeepSpeed's do. An empty optional means
// that the config leaves the choice to the engine.
namespace tessera::config {

/// No key asks for fp64. The engine sets it for a model that has such parameters.
enum class Dtype : uint8_t { fp32, bf16, fp16, fp64 };

constexpr int element_bytes(Dtype dtype) {
  return dtype == Dtype::fp64 ? 8 : dtype == Dtype::fp32 ? 4 : 2;
}

struct BatchSettings {
  int64_t global = 0;
  int64_t micro = 0;
  int64_t accumulation = 1;
  bool managed_accumulation = true;
  bool sum_over_ranks = false;  ///< gradient_allreduce_op: sum
};

struct LossScaleSettings {
  double initial = 1;
  bool dynamic = false;
  int64_t window = 1000;
  int64_t hysteresis = 2;
  bool consecutive_hysteresis = false;
  double minimum = 1;
  /// torch's GradScaler, for fp16 autocast: grows after exactly `window` clean updates.
  bool grad_scaler = false;
};

struct PrecisionSettings {
  Dtype weights = Dtype::fp32;
  Dtype accumulation = Dtype::fp32;
  kernels::StateFormat state;
  uint64_t rounding_seed = 0;
  std::optional<Dtype> communication;
  std::optional<Dtype> buffers;
  std::optional<Dtype> autocast;
  bool cast_inputs = false;  ///< fp16.auto_cast
  LossScaleSettings loss_scale;
  int64_t max_skipped_steps = 100;
};

enum class OffloadDevice { none, cpu, nvme };

struct OffloadSettings {
  OffloadDevice device = OffloadDevice::none;
  std::string nvme_path;
  bool pin_memory = true;
  int64_t buffer_count = 4;
  std::optional<int64_t> buffer_size;
  double ratio = 1;
};

struct AioSettings {
  int64_t block_size = 1 << 20;
  int64_t queue_depth = 8;
  int64_t intra_op_parallelism = 1;
  bool single_submit = false;
  bool overlap_events = true;
};

struct ZeroSettings {
  int stage = 0;
  std::optional<int> shard_size;  ///< Of a shard group, if that is fewer than all ranks.
  bool shards_by_machine = false;
  std::optional<int> secondary_shard_size;  ///< zero_hpz_partition_size, if that is fewer still.
  OffloadSettings offload_optimizer;        ///< `none` at stage 0, unless placement is automatic.
  OffloadSettings offload_param;            ///< `none` below stage 3.
  /// The two above then stand for CPU offload of all that the stage allows. The first has the
  /// folder for what the host has no room for, if there is one.
  bool auto_placement = false;
  double spare_device_memory = 0;
  AioSettings aio;
  bool overlap_comm = true;
  bool overlap_update = false;
  std::optional<int64_t> reduce_bucket_size;
  std::optional<int64_t> allgather_bucket_size;
  std::optional<int64_t> sub_group_size;
  std::optional<int64_t> prefetch_bucket_size;
  std::optional<int64_t> max_live_parameters;
  std::optional<int64_t> max_reuse_distance;
  int64_t param_persistence_threshold = 100'000;
  std::optional<int64_t> model_persistence_threshold;
  std::optional<int64_t> unit_size;  ///< tessera.unit_size
  std::vector<std::string> units;    ///< Patterns of modules that each form one unit.
};

struct LambSettings {
  kernels::Adam adam;
  bool eps_inside_sqrt = false;
  double max_coeff = 10;
  double min_coeff = 0.01;
};

struct MuonSettings {
  double lr = 0.02;
  double momentum = 0.95;
  kernels::Adam adam;  ///< For what is no matrix. Its weight_decay holds for matrices too.
  std::optional<double> common_lr = {};  ///< params.lr, which both rates may override.
};

/// A name that the user registered. `params` is the section's "params" object as JSON text.
struct RegisteredSettings {
  std::string params;
};

struct OptimizerSettings {
  std::string type;
  std::variant<kernels::Rule, LambSettings, MuonSettings, RegisteredSettings> algorithm;
  bool maximize = false;  ///< params.maximize
};

struct SchedulerSettings {
  std::string type;
  std::variant<Schedule, RegisteredSettings> algorithm;
};

/// Selects the parameters that fit one of `match` (if any is given) and one of `kinds` (likewise).
struct GroupRule {
  std::vector<std::string> match;
  std::vector<std::string> kinds;  ///< "bias", "norm" or "embedding"
  std::optional<double> lr;
  std::optional<double> weight_decay;
  double lr_mult = 1;
  double decay_mult = 1;
};

/// One optimizer with its parameters, schedule and clipping.
struct OptimizerConfig {
  std::string name;                ///< Empty for the main optimizer, which takes what is left.
  std::vector<std::string> match;  ///< Patterns of parameter names.
  std::optional<OptimizerSettings> optimizer;
  std::optional<SchedulerSettings> scheduler;
  std::vector<GroupRule> groups;
  double gradient_clipping = 1;  ///< 0 is off.
  /// Of the entry in tessera.optimizers. It or the optimizer's own `maximize` asks for ascent.
  bool maximize = false;
  bool per_tensor = false;  ///< per_tensor_optimizer
};

struct FreezeRule {
  std::vector<std::string> match;
  std::optional<int64_t> until_update;
};

struct MonitorSettings {
  int64_t steps_per_print = 0;  ///< 0 is never.
  bool wall_clock_breakdown = false;
  std::optional<std::string> csv_folder;
  std::optional<std::string> tensorboard_folder;
};

struct Settings {
  BatchSettings batch;
  PrecisionSettings precision;
  ZeroSettings zero;
  std::vector<OptimizerConfig> optimizers;  ///< The main one first, always present.
  std::vector<FreezeRule> freeze;
  bool force_cpu_optimizer = false;  ///< zero_force_ds_cpu_optimizer is true outright.
  bool activation_checkpointing = false;
  bool checkpoint_on_host = false;  ///< activation_checkpointing.cpu_checkpointing
  bool recycle_memory = true;
  bool synchronous = false;
  std::string trace_path;
  MonitorSettings monitors;
};

}  // namespace tessera::config
