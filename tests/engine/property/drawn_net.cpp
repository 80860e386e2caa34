#include "tests/engine/property/drawn_net.h"

#include <tessera/recompute.h>

#include <random>

namespace tessera::testing {
namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 17;
constexpr int64_t kRows = 4;
/// With most widths, a layer this wide outgrows a transfer buffer.
constexpr int64_t kWide = 601;

}  // namespace

DrawnNet::DrawnNet(Draw draw, uint64_t seed) : draw_(std::move(draw)) {
  torch::manual_seed(seed);
  if (draw_.tokens) {
    embedding_ = register_module("embedding", nn::Embedding(kVocabulary, draw_.width));
    embedding_->weight.data().mul_(0.5);
  }
  head_ = register_parameter(
      "head", draw_.tokens ? embedding_->weight : at::randn({kVocabulary, draw_.width}) * 0.5);
  for (const BlockDraw& block : draw_.blocks) {
    blocks_.push_back(register_module(c10::str("b", blocks_.size()), std::make_shared<Module>()));
    functions_.push_back(build(block.layer, *blocks_.back()));
    // LAMB divides by a tensor's norm, so none may start as zeros.
    for (const at::Tensor& each : blocks_.back()->parameters()) {
      each.data().add_(at::randn_like(each), 0.02);
    }
  }
  if (draw_.dtype == at::kDouble) to(at::kDouble);
}

DrawnNet::Function DrawnNet::build(Layer layer, Module& block) const {
  const int64_t width = draw_.width;
  const auto linear = [&](const char* name, int64_t in, int64_t out) {
    return block.register_module(name, nn::Linear(in, out));
  };
  switch (layer) {
    case Layer::linear:
      return [f = linear("f", width, width)](const at::Tensor& x) { return f->forward(x).tanh(); };
    case Layer::transposed:
      return [w = block.register_parameter("w", (at::randn({width, width}) * 0.3).t())](
                 const at::Tensor& x) { return x.mm(w).tanh(); };
    case Layer::norm:
      return [f = block.register_module("f", nn::LayerNorm(nn::LayerNormOptions({width})))](
                 const at::Tensor& x) { return f->forward(x); };
    case Layer::gain:
      return [gain = block.register_parameter("gain", at::scalar_tensor(0.8)),
              empty = block.register_parameter("empty", at::zeros({0, 3}))](const at::Tensor& x) {
        return x * gain + empty.sum();
      };
    case Layer::convolution:
      return [f = block.register_module("f", nn::Conv1d(nn::Conv1dOptions(1, 2, 3).padding(1)))](
                 const at::Tensor& x) { return x + f->forward(x.unsqueeze(1)).mean(1); };
    case Layer::wide:
      return [up = linear("up", width, kWide), down = linear("down", kWide, width)](
                 const at::Tensor& x) { return x + down->forward(up->forward(x).tanh()); };
    case Layer::attention:
      return [qkv = linear("qkv", width, 3 * width)](const at::Tensor& x) {
        const std::vector<at::Tensor> parts = qkv->forward(x).chunk(3, 1);
        return x + parts[0].mm(parts[1].t()).softmax(1).mm(parts[2]);
      };
    case Layer::again:
      // The first block once more, whatever lies between.
      return [first = functions_.empty() ? Function() : functions_.front(),
              shift = block.register_parameter("shift", at::zeros({width}))](const at::Tensor& x) {
        return (first ? first(x) : x) + shift;
      };
    case Layer::unused:
      linear("f", width, 2);
      break;
  }
  return [](const at::Tensor& x) { return x; };
}

uint64_t DrawnNet::chance(const Batch& batch, uint64_t salt) const {
  return std::mt19937_64(((draw_.seed * 100 + batch.step) * 100 + batch.slot) * 100 + salt)();
}

at::Tensor DrawnNet::loss(const Batch& batch) {
  at::Tensor x = draw_.tokens ? embedding_(batch.tokens(kVocabulary, {kRows}))
                              : batch.normal({kRows, draw_.width});
  for (size_t i = 0; i < functions_.size(); ++i) {
    const BlockDraw& block = draw_.blocks[i];
    if (block.sometimes && chance(batch, i) % 3 != 0) continue;
    x = block.recomputed && recomputes ? checkpoint(functions_[i], x) : functions_[i](x);
  }
  const at::Tensor y = x.mm(head_.t());
  const at::Tensor error = mean_square(y - batch.normal(y.sizes(), 1));
  const bool poisoned = batch.step == draw_.poisoned_step && batch.slot == draw_.slots - 1;
  return poisoned ? error * std::numeric_limits<double>::quiet_NaN() : error;
}

double DrawnNet::weight_of(const Batch& batch) const {
  constexpr uint64_t kSalt = 99;
  return draw_.weighted ? std::array{0.0, 1.0, 7.0, 12.0}.at(chance(batch, kSalt) % 4) : 1;
}

std::vector<at::Tensor> DrawnNet::parameters_where(
    const std::function<bool(const BlockDraw&)>& chosen) const {
  std::vector<at::Tensor> all;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    if (chosen(draw_.blocks[i])) std::ranges::copy(blocks_[i]->parameters(), back_inserter(all));
  }
  return all;
}

std::vector<at::Tensor> DrawnNet::outer_parameters() const { return {head_}; }

StateDict DrawnNet::edited_parameters() const {
  StateDict named;
  for (const auto& item : blocks_.front()->named_parameters()) {
    named.insert("b0." + item.key(), item.value());
  }
  return named;
}

}  // namespace tessera::testing
