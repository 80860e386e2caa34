#pragma once

#include <dlfcn.h>
#include <tessera/tessera.h>
#include <torch/torch.h>

#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>

// The program that mock_test.py runs on the mock: mock_cases NAME [ARGUMENT].
namespace tessera::testing {

/// Define one at namespace scope. It fails by throwing.
struct Case {
  using Function = std::function<void(const std::string& argument)>;

  Case(const std::string& name, const Function& function) { all()[name] = function; }

  static std::map<std::string, Function>& all() {
    static std::map<std::string, Function> cases;
    return cases;
  }
};

inline void require(bool condition, const std::string& claim) {
  if (!condition) throw std::runtime_error("it is not true that " + claim);
}

template <class Argument>
void call_mock(const char* name, Argument argument) {
  void* const function = dlsym(RTLD_DEFAULT, name);
  require(function != nullptr, "this runs on the mock");
  reinterpret_cast<void (*)(Argument)>(function)(argument);
}

/// The mock reports before and after `work`, and mock_test.py takes the difference.
inline void report_phase(const std::string& name, const std::function<void()>& work) {
  call_mock("mock_report", "before");
  work();
  call_mock("mock_report", name.c_str());
}

inline Config config_for(int stage) {
  return Config::from_string(R"({
    train_micro_batch_size_per_gpu: 4
    gradient_clipping: 1
    optimizer: {type: "AdamW", params: {lr: 1e-3}}
    zero_optimization: {stage3_param_persistence_threshold: 64}
    tessera: {unit_size: 4096}
  })")
      .set("zero_optimization.stage", stage);
}

inline Config overlapped(int stage) {
  return config_for(stage)
      .set("zero_optimization.offload_optimizer.device", "cpu")
      .set("tessera.overlap_update", true);
}

/// A model of three units. Its batch is on the GPU already, so all copies are the engine's.
struct Learner {
  explicit Learner(const Config& config, const EngineOptions& options = {.log = only_warnings})
      : engine(Engine::initialize(model, config, options)),
        batch(torch::ones({4, 64}, at::dtype(engine.dtype()).device(engine.device()))) {
    require(engine.device().is_cuda(), "the engine is on a GPU");
  }

  static void only_warnings(LogLevel level, std::string_view line) {
    if (level == LogLevel::warning) std::cerr << line << '\n';
  }

  at::Tensor loss() {
    return engine.forward([this] { return model->forward(batch).sum(); });
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      engine.backward(loss());
      require(engine.step() == StepResult::applied, "the update is applied");
    }
  }

  torch::nn::Sequential model{torch::nn::Linear(64, 63), torch::nn::Tanh(),
                              torch::nn::Linear(63, 63), torch::nn::Linear(63, 63)};
  Engine engine;
  at::Tensor batch;
};

}  // namespace tessera::testing
