#include "integrations/command/bench/offload.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/cuda.h>

#include <algorithm>
#include <cmath>

#include "engine/config/resolve.h"
#include "engine/setup/planning.h"
#include "engine/world/devices.h"
#include "integrations/command/bench/probes.h"
#include "offload/host/swap_file.h"
#include "tessera/error.h"

namespace tessera::bench {
namespace {

constexpr int64_t kMaxParameters = 1'000'000'000'000;
/// A probe takes what the model would, up to this, which is past any cache.
constexpr int64_t kMaxProbeBytes = 256 << 20;
constexpr int64_t kStateBytesPerParameter = 16;

/// The least share to offload, in twentieths, that leaves half of the GPU to activations.
double ratio_for(const StepProbe& probe, at::Device gpu) {
  const auto total = static_cast<double>(at::accelerator::getMemoryInfo(gpu.index()).second);
  const double fitting = (total / 2 - probe.fixed_device_bytes) / probe.state_bytes;
  return std::ceil(std::clamp(1 - fitting, 0.0, 1.0) * 20) / 20;
}

Json lacks_of(const Json& report) {
  Json lacks = Json::array();
  if (report.at("bus").is_null()) {
    lacks.push_back("there is no GPU, so no bus to measure and no ratio to suggest");
  } else if (report.at("bus").at("pinned").is_null()) {
    lacks.push_back("memory could not be pinned; raise the limit on locked memory (ulimit -l)");
  }
  if (report.at("nvme").is_null()) {
    lacks.push_back("there is no disk to measure; name a folder on it with --nvme-path");
  }
  if (report.at("step").at("hidden_share").is_null()) {
    lacks.push_back("this config moves nothing between tiers here, so there is nothing to hide");
  }
  return lacks;
}

Json report_of(const World& world, const OffloadPlan& plan) {
  const at::Device device = choose_device({}, world.local_rank());
  const int64_t parameters = plan.model.parameter_count();
  const int64_t bytes =
      std::min(kMaxProbeBytes, parameters / world.size() * kStateBytesPerParameter);
  // First, since it refuses a model that does not fit.
  const StepProbe step = probe_step(world, plan);
  const Json disk = plan.nvme_path.empty() ? Json() : probe_disk(world, plan, bytes);
  Json report{{"ranks", world.size()},
              {"device", device.is_cpu() ? "cpu" : "cuda"},
              {"parameters", parameters},
              {"stage", plan.zero.stage},
              {"bus", device.is_cpu() ? Json() : probe_bus(world, device, bytes)},
              {"nvme", disk},
              {"cpu_update", probe_update(world, bytes / static_cast<int64_t>(sizeof(float)))},
              {"step", step.step},
              {"suggested",
               {{"aio", disk.is_null() ? Json() : disk.at("best").at("aio")},
                {"ratio", device.is_cpu() ? Json() : Json(ratio_for(step, device))}}}};
  Json lacks = lacks_of(report);
  report["lacks"] = std::move(lacks);
  return report;
}

}  // namespace

// With the usual 128 of width for each layer.
models::GptSpec shape_for(int64_t parameters, int64_t positions) {
  if (parameters > kMaxParameters) {
    throw UsageError(c10::str("--params must be at most 1e12, not ", parameters));
  }
  constexpr int64_t kHeadWidth = 64;
  const auto count = static_cast<double>(parameters);
  const int64_t heads = std::max(1LL, std::llround(std::cbrt(count * 128 / 12) / kHeadWidth));
  const int64_t width = heads * kHeadWidth;
  return {.layers = std::max(1LL, std::llround(count / (12.0 * width * width))),
          .width = width,
          .heads = heads,
          .positions = positions};
}

Config default_config(bool nvme) {
  return Config()
      .set("train_micro_batch_size_per_gpu", 1)
      .set("bf16.enabled", torch::cuda::is_available())
      .set("zero_optimization.stage", 2)
      .set("zero_optimization.offload_optimizer.device", nvme ? "nvme" : "cpu")
      .set("tessera.overlap_update", true);
}

OffloadPlan plan_offload(Config config, const models::GptSpec& model, const std::string& nvme_path,
                         int ranks) {
  if (!config.contains("optimizer.type")) config.set("optimizer.type", "AdamW");
  // The curves of a made-up model do not belong among those of the user's runs.
  config.assign("csv_monitor=null").assign("tensorboard=null");
  for (const std::string section : {"offload_optimizer", "offload_param"}) {
    const std::string path = "zero_optimization." + section;
    if (!nvme_path.empty() && config.contains(path)) config.set(path + ".nvme_path", nvme_path);
  }
  OffloadPlan plan{config, config::resolve(config, {.world_size = ranks}).settings.zero, model,
                   nvme_path};
  for (const auto* each : {&plan.zero.offload_param, &plan.zero.offload_optimizer}) {
    if (each->device == config::OffloadDevice::nvme) plan.nvme_path = each->nvme_path;
  }
  if (plan.zero.auto_placement && plan.nvme_path.empty()) {
    plan.nvme_path = plan.zero.offload_optimizer.nvme_path;
  }
  try {
    if (!plan.nvme_path.empty()) const offload::SwapFile trial({.folder = plan.nvme_path});
  } catch (const FileError& error) {
    throw UsageError(error.what());
  }
  return plan;
}

int ranks_of_environment() { return World::from_environment().size(); }

std::optional<Json> measure_offload(const OffloadPlan& plan) {
  const World world = World::from_environment();
  Json report = report_of(world, plan);
  if (world.rank() != 0) return std::nullopt;
  return report;
}

}  // namespace tessera::bench
