#pragma once

#include <tessera/tessera.h>
#include <torch/torch.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "integrations/launch/launch.h"
#include "integrations/models/gpt.h"

// What the benchmarks of a whole engine share.
namespace tessera::bench {

inline constexpr double kMiB = 1 << 20;

/// A GPT under AdamW with clipping, on one sequence of 32 tokens per rank and micro-step.
class Job {
 public:
  Job(const std::string& gpt, int stage, int accumulation = 1,
      const std::vector<std::string>& settings = {})
      : spec(models::GptSpec::parse(gpt, kTokens)),
        model(build_deferred([&] { return std::make_shared<models::Gpt>(spec); })),
        engine(Engine::initialize(model, config(stage, accumulation, settings),
                                  {.device = at::kCPU, .log = [](LogLevel, std::string_view) {}})) {
  }

  at::Tensor forward() {
    const at::Tensor tokens = at::randint(256, {1, kTokens});
    return engine.forward([&] { return model->loss(tokens, tokens); });
  }

  void train(int64_t updates) {
    while (engine.global_steps() < updates) {
      engine.backward(forward());
      engine.step();
    }
  }

  models::GptSpec spec;
  std::shared_ptr<models::Gpt> model;
  Engine engine;

 private:
  static constexpr int64_t kTokens = 32;

  static Config config(int stage, int accumulation, const std::vector<std::string>& settings) {
    Config config =
        Config::from_string(R"({train_micro_batch_size_per_gpu: 1, optimizer: {type: "AdamW"}})")
            .set("gradient_accumulation_steps", accumulation)
            .set("zero_optimization.stage", stage);
    for (const std::string& setting : settings) config.assign(setting);
    return config;
  }
};

/// Runs this program again as `ranks` ranks with these arguments. False if any missed a target.
inline bool run_ranks(int ranks, const std::vector<std::string>& arguments) {
  return launch_self(ranks, arguments) == 0;
}

inline bool is_rank() { return std::getenv("RANK") != nullptr; }

/// Prints a figure beside its limit on rank 0, and returns whether it holds.
inline bool report(const World& world, const char* what, double figure, const char* relation,
                   double limit) {
  const bool holds = relation[0] == '<' ? figure <= limit : figure >= limit;
  if (world.rank() == 0) {
    std::printf("  %-58s %8.3f  (%s %g)%s\n", what, figure, relation, limit,
                holds ? "" : "  MISSED");
  }
  return holds;
}

}  // namespace tessera::bench
