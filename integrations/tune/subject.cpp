#include "integrations/tune/subject.h"

#include <sstream>
#include <utility>

#include "engine/config/resolve.h"
#include "engine/config/spellings.h"

namespace tessera::tune {
namespace {

using config::Node;

constexpr const char* kGlobal = "train_batch_size";
constexpr const char* kMicro = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

Node node_at(const Config& config, const std::string& path) {
  const Node root = config::modernised(config::Access::root(config));
  config::Cursor at(root);
  std::istringstream steps(path);
  for (std::string step; std::getline(steps, step, '.');) at = at[step];
  return at.node();
}

bool is_stated(const Node& node) {
  return !node.is_null() && (!node.is_auto() || node.key == "placement");  // There it is a value.
}

/// 2 and "2" are the same to the engine.
bool alike(const Node& a, const Node& b) {
  return config::same(a, b) || (a.to_integer() && a.to_integer() == b.to_integer());
}

/// Only what the plan needs: the program may have its own optimizers, or a later tessera's keys.
config::Settings settings_of(const monitor::TrialPlan& plan) {
  const Config resolved = Config::from_string(plan.resolved_config);
  Config config;
  for (const std::string path :
       {kGlobal, kMicro, "managed_gradient_accumulation", "fp16.enabled", "bf16.enabled",
        "data_types.grad_accum_dtype", "zero_optimization.stage",
        "zero_optimization.offload_optimizer.device",
        "zero_optimization.offload_optimizer.nvme_path", "zero_optimization.offload_param.device",
        "zero_optimization.offload_param.nvme_path", "tessera.master_bits", "tessera.moment_bits",
        "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states",
        "fp16.fp16_master_weights_and_grads", "tessera.shard_size",
        "zero_optimization.mics_shard_size", "zero_optimization.zero_hpz_partition_size"}) {
    config.assign((path + '=').append(config::to_json(node_at(resolved, path))));
  }
  return config::resolve(config, {.world_size = plan.ranks}).settings;
}

}  // namespace

std::string name_of(OffloadDevice device) {
  return device == OffloadDevice::none ? "none" : device == OffloadDevice::cpu ? "cpu" : "nvme";
}

Subject::Subject(const monitor::TrialPlan& plan, std::string nvme_path)
    : plan_(plan),
      given_(Config::from_string(plan.given_config)),
      settings_(settings_of(plan)),
      nvme_path_(std::move(nvme_path)),
      own_nvme_path_(!nvme_path_.empty()) {
  for (const char* path : {"zero_optimization.offload_optimizer.nvme_path",
                           "zero_optimization.offload_param.nvme_path"}) {
    const Node stated = node_at(given_, path);
    if (nvme_path_.empty() && is_stated(stated)) nvme_path_ = stated.to_text().value_or("");
  }
}

Choice Subject::given() const {
  const config::ZeroSettings& zero = settings_.zero;
  return {zero.stage, zero.offload_optimizer.device, zero.offload_param.device, batch().micro};
}

Bytes Subject::planned(const Choice& choice) const {
  config::Settings settings = settings_;
  settings.zero.stage = choice.stage;
  if (choice.stage < 3) settings.zero.secondary_shard_size.reset();
  settings.zero.offload_optimizer.device = choice.optimizer;
  settings.zero.offload_optimizer.ratio =
      node_at(given_, "zero_optimization.offload_optimizer.ratio").to_number().value_or(1);
  settings.zero.offload_param.device = choice.weights;
  settings.batch.accumulation = batch().global / plan_.ranks / choice.micro_batch;
  Bytes bytes;
  bytes[MemoryTier::host] = plan_.other_bytes;
  for (const auto& kind :
       config::estimate_memory(settings, plan_.model, plan_.ranks,
                               plan_.accelerator ? MemoryTier::device : MemoryTier::host)) {
    for (size_t tier = 0; tier < kMemoryTiers; ++tier) bytes.on.at(tier) += kind.at(tier).bytes;
  }
  return bytes;
}

void Subject::add_batch(std::vector<Setting>& to, const Config& target, int64_t micro_batch) const {
  to.push_back({kMicro, {micro_batch}});
  // Stated, it outlasts a flag of the program's that puts the micro-batch back.
  to.push_back({kGlobal, {batch().global}});
  if (is_stated(node_at(target, kAccumulation)) || is_stated(node_at(given_, kAccumulation))) {
    to.push_back({kAccumulation, {batch().global / plan_.ranks / micro_batch}});
  }
}

std::vector<Subject::Setting> Subject::settings_for(const Config& target,
                                                    const Choice& choice) const {
  std::vector<Setting> settings = {
      {"zero_optimization.stage", {int64_t{choice.stage}}, {int64_t{0}}},
      {"tessera.placement", {std::string("manual")}, {std::string("manual")}}};
  const auto add_offload = [&](const std::string& section, OffloadDevice device) {
    settings.push_back({section + ".device", {name_of(device)}, {name_of(OffloadDevice::none)}});
    const std::string path = section + ".nvme_path";
    if (device == OffloadDevice::nvme && (own_nvme_path_ || !is_stated(node_at(target, path)))) {
      settings.push_back({path, {nvme_path_}});
    }
  };
  add_offload("zero_optimization.offload_optimizer", choice.optimizer);
  add_offload("zero_optimization.offload_param", choice.weights);
  if (choice.micro_batch != batch().micro) add_batch(settings, target, choice.micro_batch);
  if (choice.unit_size == 0) return settings;
  settings.push_back({"tessera.unit_size", {choice.unit_size}});
  // These are upper limits, which only matter where they are in the way.
  for (const char* path :
       {"zero_optimization.reduce_bucket_size", "zero_optimization.allgather_bucket_size"}) {
    const int64_t limit = node_at(given_, path).to_integer().value_or(0);
    if (limit > 0 && limit < choice.unit_size) settings.push_back({path, {choice.unit_size}});
  }
  return settings;
}

std::vector<std::string> Subject::assignments(const Config& target, const Choice& choice) const {
  std::vector<std::string> opened;
  std::vector<std::string> lines;
  for (const auto& [path, value, fallback] : settings_for(target, choice)) {
    Node holds = node_at(target, path);
    if (holds.is_auto()) holds = node_at(given_, path);
    if (alike(is_stated(holds) ? holds : fallback, value)) continue;
    // A section that is "auto" has to give way to one with keys.
    for (size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1)) {
      const std::string section = path.substr(0, dot);
      if (node_at(target, section).is_auto()) opened.push_back(section + "=null");
    }
    lines.push_back((path + '=').append(config::to_json(value)));
  }
  lines.insert(lines.begin(), opened.begin(), opened.end());
  return lines;
}

std::vector<std::string> Subject::overrides(const Choice& choice) const {
  return assignments(given_, choice);
}

Config Subject::tuned(const Config& file, const Choice& choice) const {
  Config result = file;
  for (const std::string& assignment : assignments(file, choice)) result.assign(assignment);
  return result;
}

std::vector<std::string> Subject::contested(const Config& file, const Choice& choice) const {
  std::vector<std::string> lines;
  for (const Setting& setting : settings_for(file, choice)) {
    const Node own = node_at(given_, setting.path);
    if (is_stated(own) && !alike(own, setting.value) && !alike(own, node_at(file, setting.path))) {
      lines.push_back((setting.path + '=').append(config::brief(own)));
    }
  }
  return lines;
}

}  // namespace tessera::tune
