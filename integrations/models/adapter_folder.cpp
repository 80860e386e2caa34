#include "integrations/models/adapter_folder.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "integrations/models/section.h"

namespace tessera::models {
namespace {

using config::Node;

/// Read here, or of no account once the adapter's tensors exist.
const std::set<std::string_view> kKnownAdapterKeys = {
    "peft_type",         "r",
    "lora_alpha",        "lora_dropout",
    "use_rslora",        "bias",
    "init_lora_weights", "base_model_name_or_path",
    "task_type",         "revision",
    "peft_version",      "inference_mode",
    "auto_mapping",      "target_modules",
    "exclude_modules",   "layers_to_transform",
    "layers_pattern",    "fan_in_fan_out",
    "megatron_core",     "qalora_group_size",
    "eva_config",        "runtime_config"};

constexpr const char* kMergeInPython =
    "merge the adapter into its model with PEFT's merge_and_unload, and save that";

void refuse_other_adapters(Node& root) {
  const Section json(root);
  const auto refuse = [&](const std::string& key) {
    json.refuse(key, config::brief(json[key]) + " is not supported; " + kMergeInPython);
  };
  for (const Node& each : root.items) {
    const bool is_empty = (each.is<Node::List>() || each.is<Node::Object>()) && each.items.empty();
    const bool is_off = each.is_null() || is_empty || each.to_bool() == false;
    if (!is_off && !kKnownAdapterKeys.contains(each.key)) refuse(each.key);
  }
  json.require("peft_type");
  if (json["peft_type"].to_text() != "LORA") refuse("peft_type");
  if (json.has("bias") && json["bias"].to_text() != "none") refuse("bias");
  if (const char* key = "init_lora_weights"; json.has(key) && !json[key].to_bool()) {
    // The others, such as PiSSA, change the base weights too.
    constexpr std::array kHarmless = {"gaussian", "eva", "orthogonal"};
    if (std::ranges::count(kHarmless, json[key].to_text().value_or("")) == 0) refuse(key);
  }
}

Node read_adapter_config(const std::filesystem::path& file) try {
  const Config config = Config::from_file(file);
  return config::Access::root(config);
} catch (const ConfigError& error) {
  throw UsageError(error.what());
}

}  // namespace

AdapterFolder::AdapterFolder(const std::filesystem::path& folder) : path(absolute(folder)) {
  Node root = read_adapter_config(folder / kConfig);
  refuse_other_adapters(root);
  const Section json(root);
  if (json.mentions("lora_alpha") && !json.has("lora_alpha"))
    json.refuse_value("lora_alpha", "a number");
  shape = {.rank = json.integer("r", 8, AdapterShape::kMaxRank),
           .alpha = json.above(0, "lora_alpha", 8),
           .dropout = json.fraction("lora_dropout", 0)};
  if (json.flag("use_rslora", false)) shape.alpha *= std::sqrt(static_cast<double>(shape.rank));
  if (json.has("base_model_name_or_path"))
    base = json["base_model_name_or_path"].to_text().value_or("");
  if (std::error_code ignored; !exists(folder / kWeights, ignored)) {
    throw UsageError("'" + folder.string() + "' has no " + kWeights + ", and tessera reads no " +
                     "pickles; save the adapter with a recent PEFT");
  }
  weights = std::make_shared<const files::WeightFiles>(folder / kWeights);
}

std::set<std::string> AdapterFolder::layers_in(const ModelSpec& spec) const {
  const auto refuse = [&](const std::string& cause, const char* remedy) {
    throw UsageError("'" + path.string() + "' " + cause + "; " + remedy);
  };
  const std::vector<std::string> names = weights->names();
  std::set<std::string> unused(names.begin(), names.end());
  std::set<std::string> layers;
  for (const auto& [name, sizes] : layout_of(spec).weights) {
    const std::string layer = name.substr(0, name.rfind('.'));
    const bool is_head = name == WeightLayout::kHead;
    const bool is_linear = sizes.size() == 2 && (is_head || std::ranges::count(layer, '.') > 1);
    if (!is_linear || weights->find(stored_name(layer + ".lora_A")) == nullptr) continue;
    const bool is_transposed = std::holds_alternative<Gpt2Spec>(spec) && !is_head;
    const auto take = [&](const char* part, const std::vector<int64_t>& expected) {
      const files::TensorInfo* stored = weights->find(stored_name(layer + part));
      if (stored == nullptr || stored->shape != expected ||
          (stored->dtype != "F32" && stored->dtype != "BF16" && stored->dtype != "F16")) {
        refuse("has no " + files::excerpt(layer + part) + " that fits the model and its own rank",
               "give the model that the adapter was trained on");
      }
      unused.erase(stored->name);
    };
    take(".lora_A", {shape.rank, sizes[is_transposed ? 0 : 1]});
    take(".lora_B", {sizes[is_transposed ? 1 : 0], shape.rank});
    layers.insert(layer);
  }
  if (!unused.empty()) {
    refuse("has " + files::excerpt(*unused.begin()) + ", which adapts no linear layer of the model",
           kMergeInPython);
  }
  if (layers.empty()) refuse("adapts no layer", "save the adapter again");
  return layers;
}

std::string AdapterFolder::stored_name(const std::string& parameter) {
  return "base_model.model." + parameter + ".weight";
}

std::string AdapterFolder::config_for(const AdapterShape& shape, const std::string& base,
                                      const std::set<std::string>& targets,
                                      bool weights_are_transposed) {
  Node root = Node::object();
  root.put("peft_type", {std::string("LORA")});
  root.put("task_type", {std::string("CAUSAL_LM")});
  root.put("base_model_name_or_path", base.empty() ? Node() : Node{base});
  root.put("r", {shape.rank});
  root.put("lora_alpha", {shape.alpha});
  root.put("lora_dropout", {shape.dropout});
  root.put("bias", {std::string("none")});
  root.put("fan_in_fan_out", {weights_are_transposed});
  root.put("inference_mode", {true});
  Node& list = root.put("target_modules", Node::list());
  for (const std::string& each : targets) list.items.push_back({each});
  return config::to_json(root) + "\n";
}

}  // namespace tessera::models
