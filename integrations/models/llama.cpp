#include "integrations/models/llama.h"

#include <torch/torch.h>

#include <vector>

#include "integrations/models/layers.h"
#include "offload/host_copy.h"

namespace tessera::models {
namespace llama {
namespace {

using torch::nn::Module;

std::shared_ptr<Projection> make_projection(const LlamaSpec& spec, int64_t in, int64_t out,
                                            bool bias) {
  return std::make_shared<Projection>(
      Projection::Options{.in = in, .out = out, .bias = bias, .deviation = spec.deviation});
}

struct RmsNorm : Module {
  explicit RmsNorm(const LlamaSpec& spec) : RmsNorm(spec, spec.width) {}
  RmsNorm(const LlamaSpec& spec, int64_t width)
      : epsilon(spec.norm_epsilon), weight(register_parameter("weight", torch::ones({width}))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return torch::rms_norm(x, {x.size(-1)}, weight, epsilon);
  }

  double epsilon;
  at::Tensor weight;
};

/// Turns element i of each head together with element i + head_size / 2. The angles are no buffer
/// of the model, so that no cast to 16 bits can reach them.
struct Rotation {
  Rotation(const LlamaSpec& spec, const Records& records) {
    const at::Tensor frequencies =
        offload::upload(torch::tensor(spec.rope.frequencies(spec.head_size, records.longest())),
                        records.positions().device(), at::kFloat);
    const at::Tensor angles =
        records.positions().to(at::kFloat).unsqueeze(2).unsqueeze(3) * frequencies;
    cos = angles.cos() * spec.rope.amplitude;
    sin = angles.sin() * spec.rope.amplitude;
    cos = torch::cat({cos, cos}, -1);
    sin = torch::cat({-sin, sin}, -1);
  }

  /// Of `x` [batch, time, heads, head_size].
  at::Tensor apply(const at::Tensor& x) const {
    const auto halves = x.chunk(2, -1);
    return x * cos.to(x.dtype()) + torch::cat({halves[1], halves[0]}, -1) * sin.to(x.dtype());
  }

  at::Tensor cos, sin;
};

struct Attention : Module {
  Attention(const LlamaSpec& spec, int64_t layer)
      : head_size(spec.head_size), window(spec.windows[layer]), dropout(spec.attention_dropout) {
    const auto add = [&](const char* name, int64_t heads) {
      return register_module(name,
                             make_projection(spec, spec.width, heads * head_size, spec.qkv_bias));
    };
    query = add("q_proj", spec.heads);
    key = add("k_proj", spec.kv_heads);
    value = add("v_proj", spec.kv_heads);
    out = register_module(
        "o_proj", make_projection(spec, spec.heads * head_size, spec.width, spec.output_bias));
    if (!spec.normalises_heads) return;
    query_norm = register_module("q_norm", std::make_shared<RmsNorm>(spec, head_size));
    key_norm = register_module("k_norm", std::make_shared<RmsNorm>(spec, head_size));
  }

  at::Tensor forward(const at::Tensor& x, const Rotation& rotation, const Records& records) const {
    const auto heads_of = [&](const Projection& projection, const RmsNorm* norm) {
      const at::Tensor y = projection.forward(x).unflatten(2, {-1, head_size});
      return norm != nullptr ? norm->forward(y) : y;
    };
    const at::Tensor q = rotation.apply(heads_of(*query, query_norm.get()));
    const at::Tensor k = rotation.apply(heads_of(*key, key_norm.get()));
    const at::Tensor v = heads_of(*value, nullptr);
    return out->forward(
        records.attend(q, k, v, std::bind_front(&Attention::attend, this)).flatten(2));
  }

  at::Tensor attend(const at::Tensor& q, at::Tensor k, at::Tensor v) const {
    const int64_t length = q.size(2);
    std::optional<at::Tensor> mask;
    if (window > 0 && window < length) {
      mask = torch::ones({length, length}, q.options().dtype(at::kBool)).tril_().triu_(1 - window);
    }
    // A GPU's fused kernels share keys among queries only in 16 bits and without a mask.
    const int64_t group = q.size(1) / k.size(1);
    if (group > 1 && !q.is_cpu() && (mask || q.scalar_type() == at::kFloat)) {
      k = k.repeat_interleave(group, 1);
      v = v.repeat_interleave(group, 1);
    }
    return torch::scaled_dot_product_attention(q, k, v, mask, is_training() ? dropout : 0,
                                               /*is_causal=*/!mask, /*scale=*/{},
                                               /*enable_gqa=*/k.size(1) != q.size(1));
  }

  int64_t head_size, window;
  double dropout;
  std::shared_ptr<Projection> query, key, value, out;
  std::shared_ptr<RmsNorm> query_norm, key_norm;
};

struct Mlp : Module {
  explicit Mlp(const LlamaSpec& spec) : activation(spec.activation) {
    const auto add = [&](const char* name, int64_t in, int64_t out) {
      return register_module(name, make_projection(spec, in, out, spec.mlp_bias));
    };
    gate = add("gate_proj", spec.width, spec.inner);
    up = add("up_proj", spec.width, spec.inner);
    down = add("down_proj", spec.inner, spec.width);
  }

  at::Tensor forward(const at::Tensor& x) const {
    const at::Tensor opening = activate(activation, gate->forward(x));
    return down->forward(opening * up->forward(x));
  }

  Activation activation;
  std::shared_ptr<Projection> gate, up, down;
};

struct Block : Module {
  Block(const LlamaSpec& spec, int64_t layer)
      : attention_norm(register_module("input_layernorm", std::make_shared<RmsNorm>(spec))),
        attention(register_module("self_attn", std::make_shared<Attention>(spec, layer))),
        mlp_norm(register_module("post_attention_layernorm", std::make_shared<RmsNorm>(spec))),
        mlp(register_module("mlp", std::make_shared<Mlp>(spec))) {}

  at::Tensor forward(const at::Tensor& input, const Rotation& rotation,
                     const Records& records) const {
    const at::Tensor x =
        input + attention->forward(attention_norm->forward(input), rotation, records);
    return x + mlp->forward(mlp_norm->forward(x));
  }

  std::shared_ptr<RmsNorm> attention_norm;
  std::shared_ptr<Attention> attention;
  std::shared_ptr<RmsNorm> mlp_norm;
  std::shared_ptr<Mlp> mlp;
};

}  // namespace
}  // namespace llama

struct Llama::Transformer : torch::nn::Module {
  explicit Transformer(const LlamaSpec& spec)
      : embedding(register_module(
            "embed_tokens",
            make_embedding(spec.vocab, spec.width, spec.deviation, spec.padding_token))),
        blocks(register_module("layers", torch::nn::ModuleList())),
        norm(register_module("norm", std::make_shared<llama::RmsNorm>(spec))) {
    for (int64_t i = 0; i < spec.layers; ++i) {
      blocks->push_back(std::make_shared<llama::Block>(spec, i));
    }
  }

  torch::nn::Embedding embedding;
  torch::nn::ModuleList blocks;
  std::shared_ptr<llama::RmsNorm> norm;
};

Llama::Llama(const ModelConfig& model_config, std::optional<CheckpointOptions> recompute)
    : Decoder(model_config, recompute) {
  const auto& spec = std::get<LlamaSpec>(model_config.spec());
  transformer_ = register_module("model", std::make_shared<Transformer>(spec));
  if (!spec.tied) add_head(spec.width, spec.deviation);
}

at::Tensor Llama::hidden(const at::Tensor& tokens, const Records& records) {
  const llama::Rotation rotation(std::get<LlamaSpec>(config().spec()), records);
  at::Tensor x = transformer_->embedding(tokens);
  for (const auto& module : *transformer_->blocks) {
    const auto* block = module->as<llama::Block>();
    x = run_block([=](const at::Tensor& input) { return block->forward(input, rotation, records); },
                  x);
  }
  return transformer_->norm->forward(x);
}

const at::Tensor& Llama::token_embedding() const { return transformer_->embedding->weight; }

}  // namespace tessera::models
