#include "engine/config/resolve.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "engine/config/algorithms.h"
#include "engine/config/batch.h"
#include "engine/config/shard_sizes.h"
#include "engine/config/spellings.h"
#include "engine/config/state_format.h"
#include "engine/config/validate.h"
#include "tessera/error.h"

namespace tessera::config {
namespace {

std::optional<Dtype> dtype_at(const Cursor& at) {
  if (!at.present()) return std::nullopt;
  return at.text() == "fp16" ? Dtype::fp16 : at.text() == "bf16" ? Dtype::bf16 : Dtype::fp32;
}

std::string name_of(Dtype dtype) {
  return dtype == Dtype::fp16 ? "fp16" : dtype == Dtype::bf16 ? "bf16" : "fp32";
}

std::vector<std::string> texts_at(const Cursor& at) {
  std::vector<std::string> texts;
  for (const Cursor& item : at.items()) texts.push_back(item.text());
  return texts;
}

std::optional<std::string> monitor_folder(const Cursor& at) {
  if (!at["enabled"].flag()) return std::nullopt;
  return std::filesystem::path(at["output_path"].text()) / at["job_name"].text();
}

MonitorSettings monitors_at(const Cursor& root) {
  constexpr double kNever = 1e18;
  const double steps = std::clamp(std::ceil(root["steps_per_print"].number()), 0.0, kNever);
  return {.steps_per_print = static_cast<int64_t>(steps),
          .wall_clock_breakdown = root["wall_clock_breakdown"].flag(),
          .csv_folder = monitor_folder(root["csv_monitor"]),
          .tensorboard_folder = monitor_folder(root["tensorboard"])};
}

/// Turns a validated config into settings, and checks how its keys fit together.
class SettingsReader {
 public:
  SettingsReader(const Node& root, const ResolveOptions& options, Findings& findings)
      : root_(root), own_(root_["tessera"]), options_(options), findings_(findings) {}

  Settings read(Node& resolved) {
    Settings settings;
    settings.batch = resolve_batch(root_, options_, resolved, findings_);
    settings.precision = precision();
    format_ = settings.precision.state;
    if (Node* types = resolved.find("data_types"); types != nullptr && types->is<Node::Object>() &&
                                                   types->find("grad_accum_dtype") == nullptr) {
      types->put("grad_accum_dtype", {name_of(settings.precision.accumulation)});
    }
    settings.zero = zero(root_["zero_optimization"]);
    settings.optimizers.push_back(trainer(root_, own_));
    for (const Cursor& entry : own_["optimizers"].items()) {
      settings.optimizers.push_back(trainer(entry, entry));
    }
    for (const Cursor& rule : own_["freeze"].items()) {
      settings.freeze.push_back({texts_at(rule["match"]), rule["until"].node().to_integer()});
    }
    settings.force_cpu_optimizer = root_["zero_force_ds_cpu_optimizer"].flag();
    settings.activation_checkpointing = own_["activation_checkpointing"].flag();
    settings.checkpoint_on_host = root_["activation_checkpointing"]["cpu_checkpointing"].flag();
    settings.recycle_memory = own_["recycle_memory"].flag();
    settings.synchronous = own_["synchronous"].flag();
    settings.trace_path = own_["trace"].text();
    settings.monitors = monitors_at(root_);
    return settings;
  }

 private:
  PrecisionSettings precision() {
    const Cursor types = root_["data_types"];
    PrecisionSettings out;
    out.weights = weights_dtype();
    out.accumulation = dtype_at(types["grad_accum_dtype"]).value_or(Dtype::fp32);
    read_state_format(root_, out, findings_);
    out.rounding_seed = own_["rounding_seed"].integer();
    out.communication = dtype_at(root_["communication_data_type"]);
    out.buffers = dtype_at(types["buffer_dtype"]);
    out.autocast = autocast_dtype(root_["torch_autocast"]);
    out.max_skipped_steps = own_["max_skipped_steps"].integer();
    if (out.weights == Dtype::fp16) {
      out.cast_inputs = root_["fp16"]["auto_cast"].flag();
      out.loss_scale = loss_scale(root_["fp16"]);
    } else if (out.autocast == Dtype::fp16) {
      out.loss_scale = {.initial = 65536,
                        .dynamic = true,
                        .window = 2000,
                        .hysteresis = 1,
                        .minimum = 0,
                        .grad_scaler = true};
    }
    return out;
  }

  Dtype weights_dtype() {
    const Cursor fp16 = root_["fp16"]["enabled"], bf16 = root_["bf16"]["enabled"];
    if (fp16.flag() && bf16.flag()) findings_.error(bf16, "fp16 is enabled too; choose one");
    const Dtype weights = fp16.flag() ? Dtype::fp16 : bf16.flag() ? Dtype::bf16 : Dtype::fp32;
    const Cursor stated = root_["data_types"]["param_dtype"];
    if (dtype_at(stated).value_or(weights) != weights && !fp16.node().is_guess &&
        !bf16.node().is_guess) {
      findings_.error(stated, "disagrees with fp16.enabled and bf16.enabled; change or remove it");
    }
    return weights;
  }

  std::optional<Dtype> autocast_dtype(const Cursor& autocast) {
    if (!autocast["enabled"].flag()) return std::nullopt;
    const auto dtype = dtype_at(autocast["dtype"]);
    if (dtype == Dtype::fp32) findings_.error(autocast["dtype"], "must be bf16 or fp16");
    return dtype.value_or(Dtype::bf16);
  }

  LossScaleSettings loss_scale(const Cursor& fp16) {
    if (const double fixed = fp16["loss_scale"].number(); fixed > 0) return {.initial = fixed};
    for (const char* name : {"loss_scale_window", "min_loss_scale"}) {
      const Cursor at = fp16[name];
      if (at.number() <= 0) findings_.error(at, "must be above 0 for a dynamic scale");
    }
    return {.initial = std::exp2(fp16["initial_scale_power"].number()),
            .dynamic = true,
            .window = fp16["loss_scale_window"].integer(),
            .hysteresis = std::max<int64_t>(1, fp16["hysteresis"].integer()),
            .consecutive_hysteresis = fp16["consecutive_hysteresis"].flag(),
            .minimum = fp16["min_loss_scale"].number()};
  }

  ZeroSettings zero(const Cursor& at) {
    const auto size = [&](const char* name) { return at[name].node().to_integer(); };
    for (const OffloadFlag& names : kOffloadFlags) {
      if (!at[names.flag].present()) continue;
      findings_.error(at[names.flag],
                      "repeats " + at[names.section].path() + " in an old form; remove it");
    }
    ZeroSettings out;
    out.stage = static_cast<int>(at["stage"].integer());
    read_shard_sizes(root_, options_, out, findings_);
    out.auto_placement = own_["placement"].text() == "auto";
    out.spare_device_memory = own_["spare_device_memory"].number();
    if (out.auto_placement) {
      leave_offload_to_the_engine(at, out);
    } else {
      report_idle(own_["spare_device_memory"]);
      out.offload_optimizer = offload(at["offload_optimizer"], at["stage"], 1);
      out.offload_param = offload(at["offload_param"], at["stage"], 3);
    }
    out.aio =
        aio(root_["aio"], out.offload_optimizer.device == OffloadDevice::nvme ||
                              out.offload_param.device == OffloadDevice::nvme ||
                              (out.auto_placement && !out.offload_optimizer.nvme_path.empty()));
    const Cursor overlap = own_["overlap_update"];
    out.overlap_update = overlap.present()
                             ? overlap.flag()
                             : out.stage == 3 || at["offload_optimizer"]["super_offload"].flag();
    out.overlap_comm = at["overlap_comm"].flag();
    out.reduce_bucket_size = size("reduce_bucket_size");
    out.allgather_bucket_size = size("allgather_bucket_size");
    out.sub_group_size = size("sub_group_size");
    out.prefetch_bucket_size = size("stage3_prefetch_bucket_size");
    out.max_live_parameters = size("stage3_max_live_parameters");
    out.max_reuse_distance = size("stage3_max_reuse_distance");
    out.param_persistence_threshold = at["stage3_param_persistence_threshold"].integer();
    out.model_persistence_threshold = size("stage3_model_persistence_threshold");
    out.unit_size = own_["unit_size"].node().to_integer();
    out.units = texts_at(own_["units"]);
    for (const Cursor& key : at.items()) {
      if (out.stage < 3 && key.node().key.starts_with("stage3_")) report_idle(key);
    }
    return out;
  }

  OffloadSettings offload(const Cursor& at, const Cursor& stage, int first_stage) {
    const Cursor device = at["device"], path = at["nvme_path"];
    if (device.text() == "none") return {};
    if (stage.integer() < first_stage && !stage.node().is_guess) {
      findings_.notice(device, "has no effect at stage " + brief(stage.node()) +
                                   "; it needs stage " + std::to_string(first_stage) +
                                   (first_stage < 3 ? " or higher" : ""));
      return {};
    }
    const bool nvme = device.text() == "nvme";
    if (!nvme) report_idle(path);
    if (nvme && path.text().empty() && !path.node().is_guess) {
      findings_.error(device, "nvme needs a folder; set " + path.path());
    }
    OffloadSettings out = buffers(at);
    out.device = nvme ? OffloadDevice::nvme : OffloadDevice::cpu;
    out.ratio = at["ratio"].node().to_number().value_or(1);
    return out;
  }

  /// What an offload section says whoever chooses the device.
  static OffloadSettings buffers(const Cursor& at) {
    return {.nvme_path = at["nvme_path"].text(),
            .pin_memory = at["pin_memory"].flag(),
            .buffer_count = std::max<int64_t>(1, at["buffer_count"].integer()),
            .buffer_size = at["buffer_size"].node().to_integer()};
  }

  void leave_offload_to_the_engine(const Cursor& at, ZeroSettings& out) {
    const Cursor state = at["offload_optimizer"], weights = at["offload_param"];
    for (const Cursor& key : {state["device"], state["ratio"], weights["device"]}) {
      if (key.node().is_request) findings_.notice(key, "gives way to tessera.placement \"auto\"");
    }
    out.offload_optimizer = buffers(state);
    out.offload_optimizer.device = OffloadDevice::cpu;
    if (state["nvme_path"].text().empty()) {
      out.offload_optimizer.nvme_path = weights["nvme_path"].text();
    }
    if (out.stage < 3) return;
    out.offload_param = buffers(weights);
    out.offload_param.device = OffloadDevice::cpu;
  }

  AioSettings aio(const Cursor& at, bool used) {
    for (const Cursor& key : at.items()) {
      if (!used) report_idle(key);
    }
    return {.block_size = at["block_size"].integer(),
            .queue_depth = at["queue_depth"].integer(),
            .intra_op_parallelism = at["intra_op_parallelism"].integer(),
            .single_submit = at["single_submit"].flag(),
            .overlap_events = at["overlap_events"].flag()};
  }

  void report_idle(const Cursor& at) {
    if (at.node().is_request) findings_.idle(at);
  }

  /// `at` has its keys that are DeepSpeed's, and `own` the others.
  OptimizerConfig trainer(const Cursor& at, const Cursor& own) {
    OptimizerConfig out;
    out.name = at.node().key;
    out.match = texts_at(at["match"]);
    out.optimizer = algorithm(at["optimizer"], options_.registered_optimizers, built_in_optimizer);
    if (out.optimizer && !std::holds_alternative<RegisteredSettings>(out.optimizer->algorithm)) {
      const auto* rule = std::get_if<kernels::Rule>(&out.optimizer->algorithm);
      if (const auto obstacle = obstacle_to(format_, "this " + out.optimizer->type, rule)) {
        findings_.error(at["optimizer"], *obstacle);
      }
    }
    out.scheduler = algorithm(at["scheduler"], options_.registered_schedulers, built_in_scheduler);
    for (const Cursor& rule : own["param_groups"].items()) out.groups.push_back(group(rule));
    const Cursor clipping = (at["gradient_clipping"].present() ? at : root_)["gradient_clipping"];
    out.gradient_clipping = std::max(0.0, clipping.number());
    out.maximize = at["maximize"].flag();
    out.per_tensor = own["per_tensor_optimizer"].flag();
    return out;
  }

  template <class T>
  std::optional<T> algorithm(const Cursor& at, const std::vector<std::string>& registered,
                             T (*built_in)(const Cursor&, Findings&)) {
    if (!at.present()) return std::nullopt;
    const std::string type = at["type"].text();
    if (std::count(registered.begin(), registered.end(), type) == 0) return built_in(at, findings_);
    return T{type, RegisteredSettings{to_json(at["params"].node())}};
  }

  static GroupRule group(const Cursor& at) {
    return {.match = texts_at(at["match"]),
            .kinds = texts_at(at["kinds"]),
            .lr = at["lr"].node().to_number(),
            .weight_decay = at["weight_decay"].node().to_number(),
            .lr_mult = at["lr_mult"].number(),
            .decay_mult = at["decay_mult"].number()};
  }

  const Cursor root_;
  const Cursor own_;
  const ResolveOptions& options_;
  Findings& findings_;
  kernels::StateFormat format_;
};

void collect_differences(const Node& a, const Node& b, const std::string& path,
                         std::vector<std::string>& out) {
  if (a.is<Node::Object>() && b.is<Node::Object>()) {
    const Node unset;
    auto others = members_of(b);
    for (const Node& member : a.items) {
      const auto other = others.extract(member.key);
      collect_differences(member, other ? *other.mapped() : unset, join_path(path, member.key),
                          out);
    }
    for (const Node& member : b.items) {
      if (!others.contains(member.key)) continue;
      collect_differences(unset, member, join_path(path, member.key), out);
    }
  } else if (!same(a, b)) {
    const auto value = [](const Node& node) { return node.is_null() ? "unset" : brief(node); };
    out.push_back(path + ": " + value(a) + " versus " + value(b));
  }
}

}  // namespace

Resolved resolve(const Config& config, const ResolveOptions& options) {
  if (options.world_size < 1) throw UsageError("a config needs at least one rank to resolve for");
  Node given = modernised(Access::root(config));
  given.key.clear();
  Findings findings;
  const Node settled = validate(given, options, Autos::take_defaults, findings);
  Findings repeated;
  Node resolved = without_guesses(
      options.allow_auto ? validate(given, options, Autos::stand, repeated) : settled);
  Settings settings = SettingsReader(settled, options, findings).read(resolved);
  return {std::move(settings), Access::wrap(std::move(resolved)),
          findings.conclude(options.strict)};
}

std::vector<std::string> differences(const Config& a, const Config& b) {
  std::vector<std::string> out;
  collect_differences(Access::root(a), Access::root(b), "", out);
  return out;
}

}  // namespace tessera::config
