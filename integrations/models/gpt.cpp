#include "integrations/models/gpt.h"

#include <torch/torch.h>

#include <vector>

namespace tessera::models {
namespace {

using torch::nn::Module;

at::Tensor random_weight(int64_t rows, int64_t columns) {
  return torch::empty({rows, columns}).normal_(0, 0.02);
}

torch::nn::Embedding make_embedding(int64_t count, int64_t width) {
  return torch::nn::Embedding(
      torch::nn::EmbeddingOptions(count, width)._weight(random_weight(count, width)));
}

torch::nn::LayerNorm make_norm(int64_t width) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}));
}

/// A linear layer with GPT-2's weight shape, [in, out].
struct Projection : Module {
  Projection(int64_t in, int64_t out)
      : weight(register_parameter("weight", random_weight(in, out))),
        bias(register_parameter("bias", torch::zeros({out}))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return torch::addmm(bias, x.flatten(0, 1), weight).view({x.size(0), x.size(1), -1});
  }

  at::Tensor weight, bias;
};

struct Attention : Module {
  explicit Attention(const GptSpec& spec)
      : heads(spec.heads),
        qkv(register_module("c_attn", std::make_shared<Projection>(spec.width, 3 * spec.width))),
        out(register_module("c_proj", std::make_shared<Projection>(spec.width, spec.width))) {}

  at::Tensor forward(const at::Tensor& x) const {
    const auto parts = qkv->forward(x).view({x.size(0), x.size(1), 3, heads, -1}).unbind(2);
    const at::Tensor mixed = torch::scaled_dot_product_attention(
        parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2),
        /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
    return out->forward(mixed.transpose(1, 2).reshape(x.sizes()));
  }

  int64_t heads;
  std::shared_ptr<Projection> qkv, out;
};

struct Mlp : Module {
  explicit Mlp(int64_t width)
      : up(register_module("c_fc", std::make_shared<Projection>(width, 4 * width))),
        down(register_module("c_proj", std::make_shared<Projection>(4 * width, width))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return down->forward(torch::gelu(up->forward(x), "tanh"));
  }

  std::shared_ptr<Projection> up, down;
};

struct Block : Module {
  explicit Block(const GptSpec& spec)
      : attention_norm(register_module("ln_1", make_norm(spec.width))),
        attention(register_module("attn", std::make_shared<Attention>(spec))),
        mlp_norm(register_module("ln_2", make_norm(spec.width))),
        mlp(register_module("mlp", std::make_shared<Mlp>(spec.width))) {}

  at::Tensor forward(const at::Tensor& input) {
    const at::Tensor x = input + attention->forward(attention_norm(input));
    return x + mlp->forward(mlp_norm(x));
  }

  torch::nn::LayerNorm attention_norm;
  std::shared_ptr<Attention> attention;
  torch::nn::LayerNorm mlp_norm;
  std::shared_ptr<Mlp> mlp;
};

}  // namespace

struct Gpt::Transformer : Module {
  Transformer(const GptSpec& spec, std::optional<CheckpointOptions> options)
      : recompute(options),
        token_embedding(register_module("wte", make_embedding(spec.vocab, spec.width))),
        position_embedding(register_module("wpe", make_embedding(spec.positions, spec.width))),
        blocks(register_module("h", torch::nn::ModuleList())),
        norm(register_module("ln_f", make_norm(spec.width))) {
    for (int64_t i = 0; i < spec.layers; ++i) blocks->push_back(std::make_shared<Block>(spec));
  }

  at::Tensor forward(const at::Tensor& tokens) {
    at::Tensor x = token_embedding(tokens) +
                   position_embedding(torch::arange(tokens.size(1), tokens.options()));
    for (const auto& module : *blocks) {
      const auto run = [block = module->as<Block>()](const at::Tensor& input) {
        return block->forward(input);
      };
      x = recompute ? tessera::checkpoint(*recompute, run, x) : run(x);
    }
    return norm(x);
  }

  std::optional<CheckpointOptions> recompute;
  torch::nn::Embedding token_embedding, position_embedding;
  torch::nn::ModuleList blocks;
  torch::nn::LayerNorm norm;
};

Gpt::Gpt(const GptSpec& spec, std::optional<CheckpointOptions> recompute)
    : transformer_(register_module("transformer", std::make_shared<Transformer>(spec, recompute))) {
}

at::Tensor Gpt::forward(const at::Tensor& tokens) {
  return torch::linear(transformer_->forward(tokens), transformer_->token_embedding->weight);
}

at::Tensor Gpt::loss(const at::Tensor& tokens, const at::Tensor& targets) {
  return torch::cross_entropy_loss(forward(tokens).flatten(0, 1).to(at::kFloat), targets.flatten());
}

}  // namespace tessera::models
