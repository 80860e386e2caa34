#include "integrations/models/decoder.h"

#include <torch/torch.h>

#include "integrations/models/head_loss.h"
#include "integrations/models/layers.h"
#include "offload/host_copy.h"
#include "tessera/error.h"

namespace tessera {

at::Tensor LanguageModel::loss(const at::Tensor& tokens, const at::Tensor& targets) {
  return loss({tokens, targets});
}

at::Tensor LanguageModel::loss(const TokenBatch& batch) {
  if (batch.targets.sizes() != batch.tokens.sizes()) {
    throw UsageError(c10::str("LanguageModel::loss: the tokens are ", batch.tokens.sizes(),
                              " and the targets ", batch.targets.sizes(),
                              "; give each token a target"));
  }
  if (batch.positions.defined() && batch.positions.sizes() != batch.tokens.sizes()) {
    throw UsageError("LanguageModel::loss: give each token a position, or leave all out");
  }
  return mean_loss(batch);
}

at::Tensor LanguageModel::mean_loss(const TokenBatch& batch) {
  if (batch.positions.defined() &&
      batch.positions.eq(0).sum().item<int64_t>() > batch.positions.size(0)) {
    throw UsageError("this model cannot keep the records of a sequence apart; use a TokenDataset");
  }
  const std::vector<at::Tensor> weights = parameters();
  const at::Device device = weights.empty() ? batch.tokens.device() : weights.front().device();
  const at::Tensor logits =
      forward(offload::upload(batch.tokens, device, batch.tokens.scalar_type())).flatten(0, 1);
  const at::Tensor targets = offload::upload(batch.targets, logits.device(), at::kLong).flatten();
  return models::mean_cross_entropy(logits, targets);
}

void models::Decoder::add_head(int64_t width, double deviation) {
  head_ = register_module("lm_head", std::make_shared<Projection>(Projection::Options{
                                         .in = width, .out = vocab(), .deviation = deviation}));
}

at::Tensor models::Decoder::forward(const at::Tensor& tokens) {
  check_tokens(tokens);
  const at::Tensor x = hidden(tokens, Records(tokens, {}));
  return head_ ? head_->forward(x) : torch::linear(x, token_embedding());
}

at::Tensor models::Decoder::mean_loss(const TokenBatch& batch) {
  check_tokens(batch.tokens);
  const auto moved = [device = token_embedding().device()](const at::Tensor& values) {
    return offload::upload(values, device, at::kLong);
  };
  const at::Tensor tokens = moved(batch.tokens);
  at::Tensor x = hidden(tokens, Records(tokens, batch.positions)).flatten(0, 1);
  at::Tensor targets = batch.targets.flatten();
  // On a device, the host would have to wait to learn which count.
  if (targets.is_cpu()) {
    const at::Tensor counted = targets.ne(kIgnoredTarget).nonzero().flatten();
    if (counted.numel() < targets.numel()) x = x.index_select(0, moved(counted));
    targets = targets.index_select(0, counted);
  }
  const auto [input, weight] = head_ ? head_->as_one_product(x) : std::pair(x, token_embedding());
  return head_loss(input, weight, moved(targets));
}

std::map<std::string, std::string> models::Decoder::second_names() const {
  const WeightLayout layout = layout_of(config_.spec());
  if (!layout.tied) return {};
  return {{layout.weights.front().name, WeightLayout::kHead}};
}

void models::Decoder::check_tokens(const at::Tensor& tokens) const {
  if (tokens.dim() != 2 ||
      (tokens.scalar_type() != at::kLong && tokens.scalar_type() != at::kInt)) {
    throw UsageError(c10::str("a language model takes Long tokens of shape [batch, time], not ",
                              tokens.scalar_type(), " ", tokens.sizes()));
  }
  if (tokens.size(1) > positions()) {
    throw UsageError(c10::str("a sequence of ", tokens.size(1), " tokens is past this model's ",
                              positions(), " positions; shorten it"));
  }
}

}  // namespace tessera
