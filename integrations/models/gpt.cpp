#include "integrations/models/gpt.h"

#include <torch/torch.h>

#include <cmath>

#include "integrations/models/layers.h"

namespace tessera::models {
namespace gpt2 {
namespace {

using torch::nn::Module;

torch::nn::LayerNorm make_norm(const Gpt2Spec& spec) {
  return torch::nn::LayerNorm(
      torch::nn::LayerNormOptions({spec.shape.width}).eps(spec.norm_epsilon));
}

std::shared_ptr<Projection> make_projection(const Gpt2Spec& spec, int64_t in, int64_t out) {
  return std::make_shared<Projection>(Projection::Options{.in = in,
                                                          .out = out,
                                                          .bias = true,
                                                          .layout = Projection::Layout::in_out,
                                                          .deviation = spec.deviation});
}

double attention_scale(const Gpt2Spec& spec, int64_t layer) {
  const int64_t head_size = spec.shape.width / spec.shape.heads;
  return (spec.scale_by_head_size ? 1 / std::sqrt(static_cast<double>(head_size)) : 1) /
         (spec.scale_by_depth ? static_cast<double>(layer + 1) : 1);
}

struct Attention : Module {
  Attention(const Gpt2Spec& spec, int64_t layer)
      : heads(spec.shape.heads),
        scale(attention_scale(spec, layer)),
        dropout(spec.attention_dropout),
        qkv(register_module("c_attn",
                            make_projection(spec, spec.shape.width, 3 * spec.shape.width))),
        out(register_module("c_proj", make_projection(spec, spec.shape.width, spec.shape.width))) {}

  at::Tensor forward(const at::Tensor& x, const Records& records) const {
    const auto parts =
        qkv->forward(x).view({x.size(0), x.size(1), 3, heads, x.size(2) / heads}).unbind(2);
    const auto attend = [this](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
      return torch::scaled_dot_product_attention(
          q, k, v, /*attn_mask=*/{}, is_training() ? dropout : 0, /*is_causal=*/true, scale);
    };
    return out->forward(records.attend(parts[0], parts[1], parts[2], attend).reshape(x.sizes()));
  }

  int64_t heads;
  double scale, dropout;
  std::shared_ptr<Projection> qkv, out;
};

struct Mlp : Module {
  explicit Mlp(const Gpt2Spec& spec)
      : activation(spec.activation),
        up(register_module("c_fc", make_projection(spec, spec.shape.width, spec.inner))),
        down(register_module("c_proj", make_projection(spec, spec.inner, spec.shape.width))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return down->forward(activate(activation, up->forward(x)));
  }

  Activation activation;
  std::shared_ptr<Projection> up, down;
};

at::Tensor drop(const Module& module, double rate, const at::Tensor& x) {
  return rate > 0 ? torch::dropout(x, rate, module.is_training()) : x;
}

struct Block : Module {
  Block(const Gpt2Spec& spec, int64_t layer)
      : dropout(spec.residual_dropout),
        attention_norm(register_module("ln_1", make_norm(spec))),
        attention(register_module("attn", std::make_shared<Attention>(spec, layer))),
        mlp_norm(register_module("ln_2", make_norm(spec))),
        mlp(register_module("mlp", std::make_shared<Mlp>(spec))) {}

  at::Tensor forward(const at::Tensor& input, const Records& records) {
    const at::Tensor x =
        input + drop(*this, dropout, attention->forward(attention_norm(input), records));
    return x + drop(*this, dropout, mlp->forward(mlp_norm(x)));
  }

  double dropout;
  torch::nn::LayerNorm attention_norm;
  std::shared_ptr<Attention> attention;
  torch::nn::LayerNorm mlp_norm;
  std::shared_ptr<Mlp> mlp;
};

}  // namespace
}  // namespace gpt2

struct Gpt::Transformer : torch::nn::Module {
  explicit Transformer(const Gpt2Spec& spec)
      : dropout(spec.embedding_dropout),
        token_embedding(register_module(
            "wte", make_embedding(spec.shape.vocab, spec.shape.width, spec.deviation))),
        position_embedding(register_module(
            "wpe", make_embedding(spec.shape.positions, spec.shape.width, spec.deviation))),
        blocks(register_module("h", torch::nn::ModuleList())),
        norm(register_module("ln_f", gpt2::make_norm(spec))) {
    for (int64_t i = 0; i < spec.shape.layers; ++i) {
      blocks->push_back(std::make_shared<gpt2::Block>(spec, i));
    }
  }

  at::Tensor embed(const at::Tensor& tokens, const at::Tensor& positions) {
    const at::Tensor words = token_embedding(tokens);
    const at::Tensor places = position_embedding(positions);
    return gpt2::drop(*this, dropout, words + places);
  }

  double dropout;
  torch::nn::Embedding token_embedding, position_embedding;
  torch::nn::ModuleList blocks;
  torch::nn::LayerNorm norm;
};

Gpt::Gpt(const GptSpec& spec, std::optional<CheckpointOptions> recompute)
    : Gpt(ModelConfig(spec), recompute) {}

Gpt::Gpt(const ModelConfig& model_config, std::optional<CheckpointOptions> recompute)
    : Decoder(model_config, recompute) {
  const auto& spec = std::get<Gpt2Spec>(model_config.spec());
  transformer_ = register_module("transformer", std::make_shared<Transformer>(spec));
  if (!spec.tied) add_head(spec.shape.width, spec.deviation);
}

at::Tensor Gpt::hidden(const at::Tensor& tokens, const Records& records) {
  at::Tensor x = transformer_->embed(tokens, records.positions());
  for (const auto& module : *transformer_->blocks) {
    auto* block = module->as<gpt2::Block>();
    x = run_block([=](const at::Tensor& input) { return block->forward(input, records); }, x);
  }
  return transformer_->norm(x);
}

const at::Tensor& Gpt::token_embedding() const { return transformer_->token_embedding->weight; }

}  // namespace tessera::models
