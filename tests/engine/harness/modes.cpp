#include "tests/engine/harness/modes.h"

#include <torch/cuda.h>

#include "tests/support/simulated_device.h"

namespace tessera::testing {

Config Mode::config(const std::vector<std::string>& settings) const {
  Config config = Config::from_string(R"({
    train_micro_batch_size_per_gpu: 4
    gradient_clipping: 0
    optimizer: {type: "AdamW", params: {lr: 1e-3, eps: 1e-6, weight_decay: 0.01}}
    zero_optimization: {overlap_comm: true}
    tessera: {unit_size: 200}
  })");
  config.set("gradient_accumulation_steps", accumulation).set("zero_optimization.stage", stage);
  if (stage == 3) config.set("zero_optimization.stage3_param_persistence_threshold", 4);
  if (dtype == at::kBFloat16) config.set("bf16.enabled", true);
  if (dtype == at::kHalf) config.set("fp16.enabled", true).set("fp16.initial_scale_power", 8);
  for (const std::string section : {"offload_optimizer", "offload_param"}) {
    if (offload == Offload::none || (section == "offload_param" && stage < 3)) continue;
    const std::string path = "zero_optimization." + section;
    config.set(path + ".device", offload == Offload::cpu ? "cpu" : "nvme");
    config.set(path + ".pin_memory", true);
    static const TemporaryFolder swap;
    if (offload == Offload::nvme) config.set(path + ".nvme_path", swap.path().string());
  }
  for (const std::string& setting : settings) config.assign(setting);
  return config;
}

at::Device Mode::device() const {
  if (place == Place::cpu) return at::kCPU;
  if (place != Place::gpu) return simulated_device();
  return {at::kCUDA, static_cast<at::DeviceIndex>(rank() % torch::cuda::device_count())};
}

Engine Mode::engine(const ModulePtr& model, const std::vector<std::string>& settings,
                    EngineOptions options) const {
  options.device = device();
  if (!options.log) options.log = [](LogLevel /*level*/, std::string_view /*line*/) {};
  return Engine::initialize(model, config(settings), options);
}

std::string Mode::name() const {
  const std::array offloads = {"no", "CPU", "NVMe"};
  const std::array places = {"the CPU", "late streams", "early streams", "the GPU"};
  return c10::str("stage ", stage, ", ", offloads.at(static_cast<size_t>(offload)), " offload, on ",
                  places.at(static_cast<size_t>(place)), ", accumulation ", accumulation, ", ",
                  dtype);
}

void for_each(const Modes& modes, const std::function<void(const Mode&)>& body) {
  for (const Place place : modes.places) {
    if (place == Place::late || place == Place::early) {
      simulated_device();
      set_stream_order(place == Place::late ? StreamOrder::late : StreamOrder::early);
    }
    for (const int stage : modes.stages) {
      for (const Offload offload : modes.offloads) {
        for (const int accumulation : modes.accumulations) {
          for (const at::ScalarType dtype : modes.dtypes) {
            const Mode mode{stage, offload, place, accumulation, dtype};
            SCOPED_TRACE(mode.name());
            EXPECT_NO_THROW(body(mode));
          }
        }
      }
    }
  }
}

void for_each_stage_and_offload(const std::function<void(const Mode&)>& body, int accumulation,
                                at::ScalarType dtype) {
  for_each({.accumulations = {accumulation}, .dtypes = {dtype}}, body);
  for_each({.stages = {1, 2, 3},
            .offloads = {Offload::cpu},
            .places = {Place::late},
            .accumulations = {accumulation},
            .dtypes = {dtype}},
           body);
}

}  // namespace tessera::testing
