// Defaults, and which of two keys wins, are those of `transformers`.

#include "integrations/models/model_config.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/config/node.h"
#include "integrations/models/rope_keys.h"
#include "integrations/models/section.h"

namespace tessera::models {
namespace {

using config::Node;

constexpr const char* kWeightsKey = "transformers_weights";

constexpr std::array<Choice<Activation>, 9> kActivations = {{
    {"gelu", Activation::gelu},
    {"gelu_python", Activation::gelu},
    {"gelu_new", Activation::gelu_tanh},
    {"gelu_fast", Activation::gelu_tanh},
    {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"quick_gelu", Activation::quick_gelu},
    {"relu", Activation::relu},
    {"silu", Activation::silu},
    {"swish", Activation::silu},
}};

enum class Family { gpt2, llama, mistral, ministral, qwen2, qwen3 };

constexpr std::array<Choice<Family>, 6> kFamilies = {{{"gpt2", Family::gpt2},
                                                      {"llama", Family::llama},
                                                      {"mistral", Family::mistral},
                                                      {"ministral", Family::ministral},
                                                      {"qwen2", Family::qwen2},
                                                      {"qwen3", Family::qwen3}}};
constexpr std::array<const char*, 6> kClassOfFamily = {"GPT2LMHeadModel",    "LlamaForCausalLM",
                                                       "MistralForCausalLM", "MinistralForCausalLM",
                                                       "Qwen2ForCausalLM",   "Qwen3ForCausalLM"};

bool is_qwen(Family family) { return family == Family::qwen2 || family == Family::qwen3; }

void refuse_other_maths(const Section& json) {
  const auto refuse_if = [&](bool asked, std::string_view key, const std::string& what) {
    if (asked) json.refuse(key, what + " not supported; choose a model without this setting");
  };
  if (json.has("quantization_config")) {
    json.refuse("quantization_config",
                "quantized weights are not supported; use the model that they were made from");
  }
  refuse_if(json.has("auto_map") && json["auto_map"].find("AutoModelForCausalLM") != nullptr,
            "auto_map", "a model's own Python code is");
  refuse_if(json.flag("add_cross_attention", false), "add_cross_attention", "cross-attention is");
  refuse_if(!json.flag("is_causal", true), "is_causal", "bidirectional attention is");
  refuse_if(json.flag("rope_interleaved", false), "rope_interleaved", "interleaved RoPE is");
  refuse_if(json.is_filled("pruned_heads"), "pruned_heads", "pruned heads are");
  refuse_if(json.is_filled("per_layer_config"), "per_layer_config", "layers that differ are");
}

/// tessera has no use for these, but `transformers` checks their types.
void tidy_unused_keys(const Section& json) {
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp", "n_ctx",
                          "sliding_window", "max_window_layers"}) {
    if (!json.has(key)) continue;
    const auto make_integer = [](Node& node) {
      if (const auto integer = node.to_integer()) node.value = *integer;
    };
    make_integer(json[key]);
    std::ranges::for_each(json[key].items, make_integer);
  }
  if (const char* key = "summary_first_dropout"; json.has(key)) {
    if (const auto number = json[key].to_number()) json[key].value = *number;
  }
  for (const char* key :
       {"use_cache", "summary_use_proj", "summary_proj_to_labels", "reorder_and_upcast_attn"}) {
    json.flag(key, false);
  }
}

Gpt2Spec read_gpt2(const Section& json) {
  const auto size = [&](const char* key, const char* alias, int64_t fallback, int64_t most) {
    return json.integer(alias, json.integer(key, fallback, most), most);
  };
  const GptSpec shape{.layers = size("n_layer", "num_hidden_layers", 12, kMaxLayers),
                      .width = size("n_embd", "hidden_size", 768, kMaxWidth),
                      .heads = size("n_head", "num_attention_heads", 12, kMaxWidth),
                      .vocab = json.integer("vocab_size", 50257, kMaxCount),
                      .positions = size("n_positions", "max_position_embeddings", 1024, kMaxCount)};
  if (shape.width % shape.heads != 0) {
    json.refuse("n_head", std::to_string(shape.heads) + " does not divide n_embd, which is " +
                              std::to_string(shape.width));
  }
  return {.shape = shape,
          .inner = json.integer("n_inner", 4 * shape.width, kMaxCount),
          .activation = json.choice("activation_function", Activation::gelu_tanh, kActivations),
          .norm_epsilon = json.non_negative("layer_norm_epsilon", 1e-5),
          .scale_by_head_size = json.flag("scale_attn_weights", true),
          .scale_by_depth = json.flag("scale_attn_by_inverse_layer_idx", false),
          .tied = json.flag("tie_word_embeddings", true),
          .embedding_dropout = json.fraction("embd_pdrop", 0.1),
          .attention_dropout = json.fraction("attn_pdrop", 0.1),
          .residual_dropout = json.fraction("resid_pdrop", 0.1),
          .deviation = json.non_negative("initializer_range", 0.02)};
}

std::vector<int64_t> read_windows(const Section& json, Family family, int64_t layers) {
  std::vector<int64_t> windows(layers);
  if (family == Family::llama) return windows;
  if (is_qwen(family) && !json.flag("use_sliding_window", false)) return windows;
  const int64_t window =
      json.mentions("sliding_window") ? json.integer("sliding_window", 0, kMaxCount) : 4096;
  if (!json.has("layer_types")) {
    const int64_t first =
        is_qwen(family) ? json.integer("max_window_layers", 28, kMaxLayers, 0) : 0;
    std::fill(windows.begin() + std::min(first, layers), windows.end(), window);
    return windows;
  }
  const std::vector<Node>& types = json["layer_types"].items;
  if (types.size() != windows.size()) json.refuse_value("layer_types", "one for each layer");
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i].to_text() == "sliding_attention") {
      windows[i] = window;
    } else if (types[i].to_text() != "full_attention") {
      json.refuse("layer_types", config::brief(types[i]) + " is not supported; tessera has " +
                                     "full_attention, sliding_attention");
    }
  }
  return windows;
}

struct FamilyDefaults {
  int64_t vocab = 0;
  int64_t inner = 0;
  int64_t positions = 0;
  int64_t kv_heads = 0;   ///< 0 for as many as there are heads.
  int64_t head_size = 0;  ///< 0 for the width over the heads.
};

FamilyDefaults defaults_of(Family family) {
  if (family == Family::mistral || family == Family::ministral) return {32000, 14336, 131072, 8};
  if (family == Family::qwen2) return {151936, 22016, 32768, 32};
  if (family == Family::qwen3) return {151936, 22016, 32768, 32, 128};
  return {32000, 11008, 2048, 0};
}

void read_heads(const Section& json, const FamilyDefaults& defaults, LlamaSpec& spec) {
  constexpr const char* kKvHeads = "num_key_value_heads";
  spec.heads = json.integer("num_attention_heads", 32, kMaxWidth);
  spec.kv_heads = json.mentions(kKvHeads) || defaults.kv_heads == 0
                      ? json.integer(kKvHeads, spec.heads, kMaxWidth)
                      : defaults.kv_heads;
  if (spec.heads % spec.kv_heads != 0) {
    json.refuse(kKvHeads, std::to_string(spec.kv_heads) + " does not divide the " +
                              std::to_string(spec.heads) + " attention heads");
  }
  spec.head_size = json.integer(
      "head_dim", defaults.head_size > 0 ? defaults.head_size : spec.width / spec.heads, kMaxWidth);
  if (spec.head_size == 0 || spec.head_size % 2 != 0) {
    json.refuse("head_dim",
                "is " + std::to_string(spec.head_size) + ", and RoPE needs an even number above 0");
  }
}

LlamaSpec read_llama(const Section& json, Family family) {
  const FamilyDefaults defaults = defaults_of(family);
  LlamaSpec spec{
      .vocab = json.integer("vocab_size", defaults.vocab, kMaxCount),
      .positions = json.integer("max_position_embeddings", defaults.positions, kMaxCount),
      .layers = json.integer("num_hidden_layers", 32, kMaxLayers),
      .width = json.integer("hidden_size", 4096, kMaxWidth),
      .inner = json.integer("intermediate_size", defaults.inner, kMaxCount),
      .activation = json.choice("hidden_act", Activation::silu, kActivations),
      .norm_epsilon = json.non_negative("rms_norm_eps", 1e-6),
      .tied = json.flag("tie_word_embeddings", false),
      .attention_dropout = json.fraction("attention_dropout", 0),
      .deviation = json.non_negative("initializer_range", 0.02)};
  read_heads(json, defaults, spec);
  spec.windows = read_windows(json, family, spec.layers);
  spec.rope = read_rope(json, spec.positions);
  // Many files keep the length from before the scaling.
  const double reach = spec.rope.factor * static_cast<double>(spec.rope.original_positions);
  spec.positions =
      std::max(spec.positions, static_cast<int64_t>(std::min<double>(reach, kMaxCount)));

  spec.normalises_heads = family == Family::qwen3;
  spec.output_bias =
      (family == Family::llama || family == Family::qwen3) && json.flag("attention_bias", false);
  spec.qkv_bias = spec.output_bias || family == Family::qwen2;
  spec.mlp_bias = family == Family::llama && json.flag("mlp_bias", false);
  if (json.has("pad_token_id")) {
    const int64_t token = json.integer("pad_token_id", 0, spec.vocab - 1, -spec.vocab);
    spec.padding_token = token < 0 ? token + spec.vocab : token;
  }
  return spec;
}

Config builtin_json(const GptSpec& shape) {
  Config json = Config::from_string(R"({
    "model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
    "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, "tie_word_embeddings": true,
    "bos_token_id": null, "eos_token_id": null
  })");
  json.set("n_layer", shape.layers).set("n_embd", shape.width).set("n_head", shape.heads);
  return json.set("vocab_size", shape.vocab).set("n_positions", shape.positions);
}

}  // namespace

ModelConfig::ModelConfig(const Config& json) {
  Node root = config::Access::root(json);
  const Section keys(root);
  keys.require("model_type");
  const Family family =
      keys.choice("model_type", Family::gpt2, kFamilies,
                  ". Export any other as a .pt2 file with tools/export_model.py (installed as "
                  "tessera-export-model), and train that");
  refuse_other_maths(keys);
  tidy_unused_keys(keys);
  if (keys.has(kWeightsKey) && !keys[kWeightsKey].to_text())
    keys.refuse_value(kWeightsKey, "a string");
  spec_ = family == Family::gpt2 ? ModelSpec(read_gpt2(keys)) : read_llama(keys, family);
  root.put("architectures",
           Node::list({Node{std::string(kClassOfFamily.at(static_cast<size_t>(family)))}}));
  json_ = config::Access::wrap(std::move(root));
}

ModelConfig::ModelConfig(const GptSpec& shape) : ModelConfig(builtin_json(shape)) {}

int64_t ModelConfig::vocab() const {
  const auto* gpt2 = std::get_if<Gpt2Spec>(&spec_);
  return gpt2 != nullptr ? gpt2->shape.vocab : std::get<LlamaSpec>(spec_).vocab;
}

int64_t ModelConfig::positions() const {
  const auto* gpt2 = std::get_if<Gpt2Spec>(&spec_);
  return gpt2 != nullptr ? gpt2->shape.positions : std::get<LlamaSpec>(spec_).positions;
}

void ModelConfig::turn_off_dropout() {
  std::visit([](auto& family) { family.attention_dropout = 0; }, spec_);
  if (auto* gpt2 = std::get_if<Gpt2Spec>(&spec_)) {
    gpt2->embedding_dropout = gpt2->residual_dropout = 0;
  }
}

std::string ModelConfig::weights_name() const { return json_.get(kWeightsKey, ""); }

std::string ModelConfig::to_json(std::string_view dtype) const {
  Node root = config::Access::root(json_);
  // Older versions of `transformers` read the second.
  for (const char* key : {"dtype", "torch_dtype"}) root.put(key, {std::string(dtype)});
  root.erase(kWeightsKey);  // It names the source's file.
  return config::to_json(root) + "\n";
}

}  // namespace tessera::models
