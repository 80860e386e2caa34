#include "engine/devices.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/cuda.h>

#include "tessera/error.h"

namespace tessera {

at::Device choose_device(const std::optional<at::Device>& chosen, int local_rank) {
  if (chosen && chosen->is_cpu()) return at::kCPU;
  if (chosen && !chosen->is_cuda()) {
    return chosen->has_index() ? *chosen : at::Device(chosen->type(), 0);
  }
  const int gpus = static_cast<unsigned char>(torch::cuda::device_count());
  if (!chosen && gpus == 0) return at::kCPU;
  // A launcher may show each rank only its own GPU.
  const int index = chosen && chosen->has_index() ? chosen->index() : gpus == 1 ? 0 : local_rank;
  if (index >= gpus) {
    throw UsageError(c10::str("local rank ", local_rank, " needs GPU ", index, " and sees ", gpus,
                              "; start at most one rank per GPU, or set EngineOptions::device"));
  }
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

at::Device claim_device(const std::optional<at::Device>& chosen, zero::Ranks& ranks,
                        const LogSink& /*log*/) {
  const at::Device device = choose_device(chosen, ranks.local_rank());
  if (device.is_cuda()) at::accelerator::setDeviceIndex(device.index());
  return device;
}

}  // namespace tessera
