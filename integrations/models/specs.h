#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "integrations/models/gpt_spec.h"
#include "integrations/models/rope.h"

// What decides the maths of each architecture.
namespace tessera::models {

enum class Activation { gelu, gelu_tanh, quick_gelu, relu, silu };

struct Gpt2Spec {
  GptSpec shape = {};
  int64_t inner = 4 * shape.width;
  Activation activation = Activation::gelu_tanh;
  double norm_epsilon = 1e-5;
  bool scale_by_head_size = true;
  bool scale_by_depth = false;
  bool tied = true;
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;
  double deviation = 0.02;  ///< Of random weights.
};

struct LlamaSpec {
  int64_t vocab = 0;
  int64_t positions = 0;
  int64_t layers = 0;
  int64_t width = 0;
  int64_t inner = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  Rope rope = {};
  /// By layer, how many positions a token sees, its own included. 0 for all before it.
  std::vector<int64_t> windows = {};
  Activation activation = Activation::silu;
  double norm_epsilon = 1e-6;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool normalises_heads = false;  ///< Of queries and keys, before RoPE.
  bool tied = false;
  std::optional<int64_t> padding_token = {};  ///< Its row gets no gradient from the embedding.
  double attention_dropout = 0;
  double deviation = 0.02;  ///< Of random weights.
};

using ModelSpec = std::variant<Gpt2Spec, LlamaSpec>;

/// What all of a model's LoRA adapters share.
struct AdapterShape {
  static constexpr int64_t kMaxRank = 1 << 14;

  double scale() const { return alpha / static_cast<double>(rank); }

  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
};

struct WeightShape {
  std::string name;
  std::vector<int64_t> sizes;
};

/// A model's parameters, without building it.
struct WeightLayout {
  static constexpr const char* kHead = "lm_head.weight";

  std::string prefix;  ///< Of all names but the head's. Some files leave it out.
  bool tied = false;
  std::vector<WeightShape> weights = {};  ///< The token embedding is the first.
};

WeightLayout layout_of(const ModelSpec& spec);

}  // namespace tessera::models
