#include "integrations/models/layers.h"

#include <torch/torch.h>

#include <cmath>

namespace tessera::models {
namespace {

at::Tensor random_weight(int64_t rows, int64_t columns, double deviation) {
  return torch::empty({rows, columns}).normal_(0, deviation);
}

}  // namespace

at::Tensor activate(Activation activation, const at::Tensor& x) {
  switch (activation) {
    case Activation::gelu:
      return torch::gelu(x);
    case Activation::gelu_tanh:
      return torch::gelu(x, "tanh");
    case Activation::quick_gelu:
      return x * torch::sigmoid(1.702 * x);
    case Activation::relu:
      return torch::relu(x);
    case Activation::silu:
      break;
  }
  return torch::silu(x);
}

torch::nn::Embedding make_embedding(int64_t count, int64_t width, double deviation,
                                    std::optional<int64_t> padding_token) {
  return torch::nn::Embedding(torch::nn::EmbeddingOptions(count, width)
                                  .padding_idx(padding_token)
                                  ._weight(random_weight(count, width, deviation)));
}

Projection::Projection(const Options& options) : options_(options) {
  weight_ =
      register_parameter("weight", options.layout == Layout::in_out
                                       ? random_weight(options.in, options.out, options.deviation)
                                       : random_weight(options.out, options.in, options.deviation));
  if (options.bias) bias_ = register_parameter("bias", torch::zeros({options.out}));
}

at::Tensor Projection::forward(const at::Tensor& x) const {
  const at::Tensor weight = options_.layout == Layout::in_out ? weight_ : weight_.t();
  const at::Tensor rows = x.flatten(0, 1);
  at::Tensor y = bias_.defined() ? torch::addmm(bias_, rows, weight) : torch::mm(rows, weight);
  if (adapter_) y = torch::addmm(y, lowered(rows), up_.t(), 1, adapter_->scale());
  return y.view({x.size(0), x.size(1), options_.out});
}

at::Tensor Projection::lowered(const at::Tensor& rows) const {
  return torch::mm(torch::dropout(rows, adapter_.value().dropout, is_training()), down_.t());
}

std::pair<at::Tensor, at::Tensor> Projection::as_one_product(const at::Tensor& rows) const {
  if (!adapter_) return {rows, weight_};
  return {torch::cat({rows, lowered(rows) * adapter_->scale()}, 1), torch::cat({weight_, up_}, 1)};
}

void Projection::add_adapter(const AdapterShape& shape) {
  const int64_t rank = shape.rank;
  const double bound = 1 / std::sqrt(static_cast<double>(options_.in));
  down_ = register_parameter(kDown, torch::empty({rank, options_.in}).uniform_(-bound, bound));
  up_ = register_parameter(kUp, torch::zeros({options_.out, rank}));
  adapter_ = shape;
}

void Projection::merge(const at::Tensor& weight, const at::Tensor& down,
                       const at::Tensor& up) const {
  (options_.layout == Layout::in_out ? weight.t() : weight)
      .addmm_(up, down, 1, adapter_.value().scale());
}

std::map<std::string, Projection*> projections_of(const torch::nn::Module& root) {
  std::map<std::string, Projection*> all;
  for (const auto& item : root.named_modules("", /*include_self=*/false)) {
    if (auto* projection = item.value()->as<Projection>()) all.emplace(item.key(), projection);
  }
  return all;
}

}  // namespace tessera::models
