#include <filesystem>

#include "tests/cuda_mock/suite/cases.h"

namespace tessera::testing {
namespace {

Config config_for_mode(int stage, const std::string& tier, const std::string& precision,
                       const std::filesystem::path& swap) {
  Config config = config_for(stage);
  if (precision != "fp32") config.set(precision + ".enabled", true);
  for (const std::string section : {"offload_optimizer", "offload_param"}) {
    if (tier == "gpu" || (section == "offload_param" && stage < 3)) continue;
    const std::string path = "zero_optimization." + section;
    config.set(path + ".device", tier).set(path + ".pin_memory", true);
    if (tier == "nvme") config.set(path + ".nvme_path", swap.string());
  }
  return config;
}

void run_phases(const std::string& mode, const Config& config,
                const std::filesystem::path& folder) {
  const auto phase = [&](const char* name, const std::function<void()>& work) {
    report_phase(mode + " " + name, work);
  };
  Learner first(config);
  // A forward beside the update would take the pool's buffers in an order that depends on timing.
  const auto step = [&] {
    first.train(1);
    first.engine.wait_for_update();
  };
  // Until the order of collectives is known, and every buffer is made.
  for (int i = 0; i < 5; ++i) step();
  phase("step", step);
  const auto evaluate = [&] {
    const torch::NoGradGuard no_grad;
    first.loss();
  };
  evaluate();  // The first one is audited for writes.
  phase("evaluation", evaluate);
  phase("save", [&] { first.engine.save_checkpoint(folder); });

  Learner second(config);
  phase("load", [&] { second.engine.load_checkpoint(folder); });
  second.train(1);
  second.engine.wait_for_update();
  require(second.engine.global_steps() == 7, "the resumed run goes on from step 6");
  phase("export", [&] { second.engine.save_16bit_model(folder / "model.safetensors"); });
}

const Case kModes("modes", [](const std::string& argument) {
  const std::filesystem::path folder = argument;
  for (const int stage : {0, 1, 2, 3}) {
    for (const std::string tier : {"gpu", "cpu", "nvme"}) {
      for (const std::string precision : {"fp32", "bf16", "fp16"}) {
        const std::string mode = c10::str("stage", stage, "-", tier, "-", precision);
        run_phases(mode, config_for_mode(stage, tier, precision, folder), folder / mode);
      }
    }
  }
});

}  // namespace
}  // namespace tessera::testing
