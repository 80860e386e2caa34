#include "tests/cuda_mock/suite/cases.h"

namespace tessera::testing {
namespace {

/// LibTorch warns whenever it has to repack an RNN's weights, so this must print nothing.
void train_lstm(const Config& config, bool starts_on_the_gpu) {
  torch::nn::LSTM lstm(torch::nn::LSTMOptions(7, 33).num_layers(2));
  if (starts_on_the_gpu) lstm->to(at::Device(at::kCUDA));
  Engine engine = Engine::initialize(lstm.ptr(), config, {.log = Learner::only_warnings});
  const at::Tensor batch =
      torch::ones({5, 4, 7}, at::dtype(engine.dtype()).device(engine.device()));
  const c10::Storage storage = lstm->all_weights().back().storage();
  for (int step = 0; step < 3; ++step) {
    if (step == 1) lstm->flatten_parameters();
    if (step == 1) lstm->to(engine.device());
    engine.backward(engine.forward([&] {
      if (step == 2) lstm->flatten_parameters();
      return std::get<0>(lstm(batch)).sum();
    }));
    require(engine.step() == StepResult::applied, "the update is applied");
    require(lstm->all_weights().back().storage().is_alias_of(storage), "no weight has moved");
  }
}

const Case kRnn("rnn", [](const std::string& /*argument*/) {
  for (const int stage : {0, 1, 2, 3}) {
    train_lstm(config_for(stage), /*starts_on_the_gpu=*/false);
    train_lstm(config_for(stage).set("fp16.enabled", true), /*starts_on_the_gpu=*/true);
  }
});

}  // namespace
}  // namespace tessera::testing
