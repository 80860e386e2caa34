#pragma once

#include <string>
#include <vector>

#include "integrations/command/bench/step_times.h"
#include "tests/benchmarks/job.h"

namespace tessera::bench {

/// A GPT under AdamW with clipping, on whatever device there is.
class TimedGpt {
 public:
  TimedGpt(const std::string& gpt, int64_t tokens, const std::vector<std::string>& settings)
      : spec_(models::GptSpec::parse(gpt, tokens)),
        model_(build_deferred([&] { return std::make_shared<models::Gpt>(spec_); })),
        engine_(Engine::initialize(model_, config(settings),
                                   {.log = [](LogLevel, std::string_view) {}})) {}

  double step_seconds(int64_t micro_batch, int steps) {
    return time_step(engine_, forward(micro_batch), steps);
  }
  PhaseSeconds phase_seconds(int64_t micro_batch, int steps) {
    return time_phases(engine_, forward(micro_batch), steps);
  }

  Engine& engine() { return engine_; }

 private:
  static Config config(const std::vector<std::string>& settings) {
    Config config = Config::from_string(
        R"({train_micro_batch_size_per_gpu: 1, gradient_clipping: 1, optimizer: {type: "AdamW"}})");
    for (const std::string& each : settings) config.assign(each);
    return config;
  }

  RunForward forward(int64_t micro_batch) {
    engine_.set_train_micro_batch_size(micro_batch);
    return [this, tokens = at::randint(spec_.vocab, {micro_batch, spec_.positions})] {
      return engine_.forward([&](const at::Tensor& x) { return model_->loss(x, x); }, tokens);
    };
  }

  models::GptSpec spec_;
  std::shared_ptr<models::Gpt> model_;
  Engine engine_;
};

}  // namespace tessera::bench
