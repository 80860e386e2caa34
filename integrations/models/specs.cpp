#include "integrations/models/specs.h"

#include <utility>

namespace tessera::models {
namespace {

void add_layer(WeightLayout& layout, const std::string& name, std::vector<int64_t> sizes,
               int64_t biases = 0) {
  layout.weights.push_back({layout.prefix + name + ".weight", std::move(sizes)});
  if (biases > 0) layout.weights.push_back({layout.prefix + name + ".bias", {biases}});
}

WeightLayout family_layout(const Gpt2Spec& spec) {
  const int64_t width = spec.shape.width;
  WeightLayout layout{.prefix = "transformer.", .tied = spec.tied};
  add_layer(layout, "wte", {spec.shape.vocab, width});
  add_layer(layout, "wpe", {spec.shape.positions, width});
  for (int64_t i = 0; i < spec.shape.layers; ++i) {
    const std::string block = "h." + std::to_string(i);
    add_layer(layout, block + ".ln_1", {width}, width);
    add_layer(layout, block + ".attn.c_attn", {width, 3 * width}, 3 * width);
    add_layer(layout, block + ".attn.c_proj", {width, width}, width);
    add_layer(layout, block + ".ln_2", {width}, width);
    add_layer(layout, block + ".mlp.c_fc", {width, spec.inner}, spec.inner);
    add_layer(layout, block + ".mlp.c_proj", {spec.inner, width}, width);
  }
  add_layer(layout, "ln_f", {width}, width);
  return layout;
}

WeightLayout family_layout(const LlamaSpec& spec) {
  const int64_t queries = spec.heads * spec.head_size;
  const int64_t keys = spec.kv_heads * spec.head_size;
  WeightLayout layout{.prefix = "model.", .tied = spec.tied};
  add_layer(layout, "embed_tokens", {spec.vocab, spec.width});
  for (int64_t i = 0; i < spec.layers; ++i) {
    const std::string block = "layers." + std::to_string(i);
    const auto add_linear = [&](const char* name, int64_t in, int64_t out, bool bias) {
      add_layer(layout, block + name, {out, in}, bias ? out : 0);
    };
    add_layer(layout, block + ".input_layernorm", {spec.width});
    add_linear(".self_attn.q_proj", spec.width, queries, spec.qkv_bias);
    add_linear(".self_attn.k_proj", spec.width, keys, spec.qkv_bias);
    add_linear(".self_attn.v_proj", spec.width, keys, spec.qkv_bias);
    add_linear(".self_attn.o_proj", queries, spec.width, spec.output_bias);
    if (spec.normalises_heads) {
      add_layer(layout, block + ".self_attn.q_norm", {spec.head_size});
      add_layer(layout, block + ".self_attn.k_norm", {spec.head_size});
    }
    add_layer(layout, block + ".post_attention_layernorm", {spec.width});
    add_linear(".mlp.gate_proj", spec.width, spec.inner, spec.mlp_bias);
    add_linear(".mlp.up_proj", spec.width, spec.inner, spec.mlp_bias);
    add_linear(".mlp.down_proj", spec.inner, spec.width, spec.mlp_bias);
  }
  add_layer(layout, "norm", {spec.width});
  return layout;
}

}  // namespace

WeightLayout layout_of(const ModelSpec& spec) {
  WeightLayout layout = std::visit([](const auto& family) { return family_layout(family); }, spec);
  if (!layout.tied) layout.weights.push_back({WeightLayout::kHead, layout.weights.front().sizes});
  return layout;
}

}  // namespace tessera::models
