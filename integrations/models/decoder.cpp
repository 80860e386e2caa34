#include "integrations/models/decoder.h"

#include <torch/torch.h>

#include "tessera/error.h"

namespace tessera {

at::Tensor LanguageModel::loss(const at::Tensor& tokens, const at::Tensor& targets) {
  if (targets.sizes() != tokens.sizes()) {
    throw UsageError(c10::str("LanguageModel::loss: the tokens are ", tokens.sizes(),
                              " and the targets ", targets.sizes(), "; give each token a target"));
  }
  const at::Tensor sum =
      torch::cross_entropy_loss(forward(tokens).flatten(0, 1).to(at::kFloat), targets.flatten(),
                                /*weight=*/{}, at::Reduction::Sum, kIgnoredTarget);
  return sum / targets.ne(kIgnoredTarget).sum().clamp_min(1);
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
