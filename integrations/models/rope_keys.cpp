#include "integrations/models/rope_keys.h"

#include <array>
#include <cmath>

namespace tessera::models {
namespace {

constexpr std::array<Choice<Rope::Scaling>, 5> kScalings = {{
    {"default", Rope::Scaling::none},
    {"linear", Rope::Scaling::linear},
    {"dynamic", Rope::Scaling::dynamic},
    {"llama3", Rope::Scaling::llama3},
    {"yarn", Rope::Scaling::yarn},
}};

void read_yarn(const Section& keys, Rope& rope) {
  const auto gain = [&](double weight) {
    return rope.factor <= 1 ? 1 : 0.1 * weight * std::log(rope.factor) + 1;
  };
  const double mscale = keys.non_negative("mscale", 0);
  const double all_dim = keys.non_negative("mscale_all_dim", 0);
  rope.amplitude = keys.above(0, "attention_factor",
                              mscale > 0 && all_dim > 0 ? gain(mscale) / gain(all_dim) : gain(1));
  rope.fast_turns = keys.above(0, "beta_fast", 32);
  rope.slow_turns = keys.above(0, "beta_slow", 1);
  rope.whole_pairs = keys.flag("truncate", true);
}

void refuse_partial_rotation(const Section& keys) {
  if (keys.fraction("partial_rotary_factor", 1) == 1) return;
  keys.refuse("partial_rotary_factor", "only 1 is supported; choose a model without this setting");
}

}  // namespace

Rope read_rope(const Section& json, int64_t positions) {
  Rope rope{.theta = json.above(1, "rope_theta", 10000), .original_positions = positions};
  refuse_partial_rotation(json);
  const char* name = json.is_filled("rope_scaling") || !json.has("rope_parameters")
                         ? "rope_scaling"
                         : "rope_parameters";
  if (!json.has(name)) return rope;
  const Section keys = json.section(name);
  for (const config::Node& member : json[name].items) {
    if (member.is<config::Node::Object>())
      keys.refuse(member.key, "RoPE by layer type is not supported");
  }
  refuse_partial_rotation(keys);
  rope.theta = keys.above(1, "rope_theta", rope.theta);
  rope.scaling = keys.choice(keys.has("rope_type") ? "rope_type" : "type", rope.scaling, kScalings);
  if (rope.scaling == Rope::Scaling::none) return rope;

  if (rope.scaling == Rope::Scaling::llama3 || rope.scaling == Rope::Scaling::yarn) {
    constexpr const char* kOriginal = "original_max_position_embeddings";
    rope.original_positions =
        json.integer(kOriginal, keys.integer(kOriginal, positions, kMaxCount), kMaxCount);
  }
  if (rope.scaling != Rope::Scaling::yarn) keys.require("factor");
  rope.factor = keys.above(
      0, "factor", static_cast<double>(positions) / static_cast<double>(rope.original_positions));
  if (rope.scaling == Rope::Scaling::yarn) read_yarn(keys, rope);
  if (rope.scaling == Rope::Scaling::llama3) {
    keys.require("low_freq_factor");
    keys.require("high_freq_factor");
    rope.slow_turns = keys.above(0, "low_freq_factor", 0);
    rope.fast_turns = keys.above(0, "high_freq_factor", 0);
  }
  return rope;
}

}  // namespace tessera::models
