#include "tests/cuda_mock/suite/cases.h"

namespace tessera::testing {
namespace {

void train_in_fp64(const Config& config, bool with_lbfgs) {
  torch::manual_seed(0);
  torch::nn::Linear model(64, 63);
  model->to(at::kDouble);
  EngineOptions options{.log = Learner::only_warnings};
  if (with_lbfgs) options.optimizer = std::make_shared<torch::optim::LBFGS>(model->parameters());
  Engine engine = Engine::initialize(model.ptr(), config, options);
  const at::Tensor batch = torch::ones({4, 64}, at::dtype(at::kDouble).device(engine.device()));
  for (int step = 0; step < 2; ++step) {
    engine.step([&] { engine.backward(engine.forward([&] { return model(batch).sum(); })); });
  }
  require(engine.global_steps() == 2 && model->weight.is_cuda(), "it has stepped on the GPU");
}

const Case kFp64("fp64", [](const std::string& /*argument*/) {
  for (const bool with_lbfgs : {false, true}) {
    for (const Config& config : {config_for(0), config_for(3), overlapped(2)}) {
      train_in_fp64(config, with_lbfgs);
    }
  }
});

}  // namespace
}  // namespace tessera::testing
