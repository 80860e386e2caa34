#include "engine/model/rnn_weights.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cudnn_is_acceptable_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>
#include <torch/nn/modules/rnn.h>

#include <algorithm>
#include <set>

namespace tessera {
namespace {

struct Rnn {
  std::vector<at::Tensor> weights;
  torch::nn::detail::RNNOptionsBase options;
};

template <class... Classes>
std::optional<Rnn> as_rnn(const torch::nn::Module& module) {
  std::optional<Rnn> rnn;
  const auto take = [&](const auto* found) {
    if (found != nullptr) rnn.emplace(Rnn{found->all_weights(), found->options_base});
  };
  (take(dynamic_cast<const Classes*>(&module)), ...);
  return rnn;
}

/// A value of cudnnRNNMode_t.
int64_t cudnn_mode(const torch::nn::detail::RNNOptionsBase::rnn_options_base_mode_t& mode) {
  if (std::holds_alternative<torch::enumtype::kRNN_RELU>(mode)) return 0;
  if (std::holds_alternative<torch::enumtype::kRNN_TANH>(mode)) return 1;
  return std::holds_alternative<torch::enumtype::kLSTM>(mode) ? 2 : 3;
}

bool flattens_rnns(const at::TensorOptions& options) {
  if (options.device().is_cuda()) {
    return at::_use_cudnn_rnn_flatten_weight() && at::cudnn_is_acceptable(at::empty({1}, options));
  }
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("aten::_cudnn_rnn_flatten_weight", "")
      .hasKernelForDispatchKey(options.computeDispatchKey());
}

/// Flattens stand-ins for the weights, and sees where they went.
std::vector<zero::FlatPlace> flat_places(const Rnn& rnn, const std::string& name,
                                         const at::TensorOptions& options) {
  std::vector<at::Tensor> stand_ins;
  stand_ins.reserve(rnn.weights.size());
  for (const at::Tensor& weight : rnn.weights)
    stand_ins.push_back(at::empty(weight.sizes(), options));
  const auto& its = rnn.options;
  const int64_t per_layer = (its.bias() ? 4 : 2) + (its.proj_size() > 0 ? 1 : 0);
  const at::Tensor buffer = at::_cudnn_rnn_flatten_weight(
      stand_ins, per_layer, its.input_size(), cudnn_mode(its.mode()), its.hidden_size(),
      its.proj_size(), its.num_layers(), its.batch_first(), its.bidirectional());
  std::vector<zero::FlatPlace> places;
  places.reserve(stand_ins.size());
  for (const at::Tensor& each : stand_ins) {
    places.push_back({name, buffer.numel(), each.storage_offset()});
  }
  return places;
}

/// `flatten_parameters` asks this of each weight first, and an RNN's forward only of its input.
bool cudnn_may_move(const at::Tensor& tensor) {
  return !TensorRegistry<RnnWeights::Flat>::find(tensor) &&
         at::compositeimplicitautograd::cudnn_is_acceptable(tensor);
}

void stand_before_cudnn() {
  // Never destroyed: the dispatcher may go first at exit.
  [[maybe_unused]] static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
    for (const c10::DispatchKey key : {c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA}) {
      made->impl("cudnn_is_acceptable", torch::dispatch(key, TORCH_FN(cudnn_may_move)));
    }
    return made;
  }();
}

}  // namespace

RnnWeights::RnnWeights(const ModuleTree& modules, const Model& model,
                       const at::TensorOptions& options)
    : places_(model.parameters().size()) {
  modules.for_each([&](const torch::nn::Module& module, const std::string& prefix) {
    const auto rnn = as_rnn<torch::nn::RNNImpl, torch::nn::LSTMImpl, torch::nn::GRUImpl>(module);
    if (!rnn || !flattens_rnns(options)) return;
    stand_before_cudnn();
    std::vector<size_t> indices;
    for (const at::Tensor& weight : rnn->weights) {
      flat_.add(weight, {});
      const std::optional<size_t> index = model.find(weight);
      if (index && !places_[*index] && weight.is_contiguous()) indices.push_back(*index);
    }
    // A tied weight cannot lie in two places. LibTorch then makes its copies, too.
    if (std::set(indices.begin(), indices.end()).size() != rnn->weights.size()) return;
    const std::string name = prefix.empty() ? "model" : prefix.substr(0, prefix.size() - 1);
    const std::vector<zero::FlatPlace> places = flat_places(*rnn, name, options);
    for (size_t i = 0; i < indices.size(); ++i) places_[indices[i]] = places[i];
  });
}

}  // namespace tessera
