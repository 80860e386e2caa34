#include "engine/setup/out_of_memory.h"

#include <algorithm>
#include <string>
#include <vector>

#include "offload/device_memory.h"
#include "offload/memory_names.h"

namespace tessera {
namespace {

constexpr const char* kOpening = "tessera: of the device's ";

std::vector<std::string> remedies(const config::Settings& settings) {
  const config::ZeroSettings& zero = settings.zero;
  std::vector<std::string> all;
  const auto add = [&](bool helps, const char* remedy) {
    if (helps) all.emplace_back(remedy);
  };
  const auto is_off = [](const config::OffloadSettings& offload) {
    return offload.device == config::OffloadDevice::none;
  };
  add(zero.auto_placement,
      "raise tessera.spare_device_memory, so that automatic placement offloads more");
  add(!zero.auto_placement, "set tessera.placement to \"auto\", which offloads what does not fit");
  add(!zero.auto_placement && is_off(zero.offload_optimizer),
      zero.stage > 0 ? "set zero_optimization.offload_optimizer.device to \"cpu\""
                     : "from stage 1, set zero_optimization.offload_optimizer.device to \"cpu\"");
  add(zero.offload_optimizer.ratio < 1, "raise zero_optimization.offload_optimizer.ratio");
  add(zero.stage < 3, "raise zero_optimization.stage");
  add(zero.stage == 3 && is_off(zero.offload_param),
      "set zero_optimization.offload_param.device to \"cpu\"");
  add(zero.stage == 3, "lower zero_optimization.stage3_max_live_parameters");
  add(settings.precision.weights == config::Dtype::fp32, "set bf16.enabled");
  add(settings.batch.micro > 1,
      "lower train_micro_batch_size_per_gpu, and raise gradient_accumulation_steps");
  add(!settings.activation_checkpointing,
      "recompute activations with tessera::checkpoint, or in tessera train with "
      "tessera.activation_checkpointing");
  return all;
}

}  // namespace

void explain_out_of_memory(c10::OutOfMemoryError& error, const config::Settings& settings,
                           c10::Device device, const MemoryReport& held) {
  const auto is_ours = [](const std::string& text) { return text.starts_with(kOpening); };
  if (device.is_cpu() || std::ranges::any_of(error.context(), is_ours)) return;
  const auto memory = offload::DeviceMemory::of(device);
  std::string text = kOpening + offload::size_text(memory.total) + ", ";
  int64_t others = memory.total - memory.free;
  for (size_t kind = 0; kind < kMemoryKinds; ++kind) {
    const int64_t bytes = held.of(static_cast<MemoryKind>(kind), MemoryTier::device).bytes;
    if (bytes == 0) continue;
    text += c10::str(offload::size_text(bytes), " hold ", offload::kKindNames.at(kind), ", ");
    others -= bytes;
  }
  error.add_context(c10::str(text, "and ", offload::size_text(std::max<int64_t>(others, 0)),
                             " hold activations, LibTorch's cache and what other programs have. ",
                             "To make room, ", c10::Join("; or ", remedies(settings))));
}

}  // namespace tessera
