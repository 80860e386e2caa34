#include "engine/world/devices.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/cuda.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "engine/world/environment.h"
#include "offload/compute.h"
#include "offload/cuda_runtime.h"
#include "tessera/error.h"
#include "zero/comm/backends/nccl_communicator.h"
#include "zero/comm/message.h"
#include "zero/comm/sockets.h"

namespace tessera {
namespace {

constexpr const char* kOneRankPerGpu =
    "start at most one rank per GPU, or set CUDA_VISIBLE_DEVICES= to train on the CPU";

int visible_gpus() { return static_cast<unsigned char>(torch::cuda::device_count()); }

/// Equal for two ranks that NCCL would take to be on one GPU, and otherwise not, or empty.
std::string gpu_identity(at::Device device) {
  const auto bus = device.is_cuda() ? offload::pci_bus_id(device) : std::nullopt;
  return bus ? zero::pack(*bus, variable("NCCL_HOSTID").value_or(zero::machine_identity())) : "";
}

struct DeviceChoice {
  static auto fields(auto& self) { return std::tie(self.refusal, self.gpu); }

  std::string refusal;
  std::string gpu;
};

/// Why a rank cannot use each, or nothing.
struct Fallbacks {
  static auto fields(auto& self) { return std::tie(self.kernels, self.nccl); }

  std::string kernels;
  std::string nccl;
};

/// Collective. What one rank lacks, all refuse alike.
at::Device choose_together(const std::optional<at::Device>& chosen, zero::Ranks& ranks) {
  at::Device device = at::kCPU;
  DeviceChoice own;
  try {
    device = choose_device(chosen, ranks.local_rank());
  } catch (const UsageError& error) {
    own.refusal = error.what();
  }
  own.gpu = gpu_identity(device);
  const std::vector<DeviceChoice> all = ranks.order().all_gather("the devices", own);
  std::map<std::string, size_t> holders;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto& [refusal, gpu] = all[rank];
    if (!refusal.empty()) throw UsageError(refusal);
    if (gpu.empty() || holders.emplace(gpu, rank).second) continue;
    throw UsageError(c10::str("ranks ", holders[gpu], " and ", rank,
                              " would share one GPU, which NCCL refuses; ", kOneRankPerGpu,
                              ". To share it all the same, give each rank its own NCCL_HOSTID"));
  }
  return device;
}

/// Collective. One rank that is slow slows all, and by default only rank 0's log is shown.
void warn_of_fallbacks(at::Device device, zero::Ranks& ranks, const LogSink& log) {
  Fallbacks own;
  if (device.is_cuda()) own.kernels = offload::cuda_kernels_obstacle(device).value_or("");
  if (device.is_cuda() && ranks.size() > 1) {
    own.nccl = zero::NcclCommunicator::obstacle().value_or("");
  }
  const std::vector<Fallbacks> all = ranks.order().all_gather("the kernels", own);
  std::set<std::string> said = {""};
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto& [kernels, nccl] = all[rank];
    const std::string where = ranks.size() > 1 ? c10::str("on rank ", rank, " ") : "";
    if (said.insert(kernels).second) {
      log(LogLevel::warning,
          c10::str("updates and sums on the GPU run as ATen operators, which is slower, since ",
                   where, kernels));
    }
    if (said.insert(nccl).second) {
      log(LogLevel::warning,
          c10::str("the GPUs exchange through host memory and not over NCCL, which is much ",
                   "slower, since ", where, nccl));
    }
  }
}

}  // namespace

at::Device choose_device(const std::optional<at::Device>& chosen, int local_rank) {
  if (chosen && chosen->is_cpu()) return at::kCPU;
  if (chosen && !chosen->is_cuda()) {
    return chosen->has_index() ? *chosen : at::Device(chosen->type(), 0);
  }
  const int gpus = visible_gpus();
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
                        const LogSink& log) {
  const at::Device device = choose_together(chosen, ranks);
  if (device.is_cuda()) at::accelerator::setDeviceIndex(device.index());
  warn_of_fallbacks(device, ranks, log);
  return device;
}

void require_gpu_for_each(int ranks) {
  const int gpus = visible_gpus();
  if (gpus == 0 || ranks <= gpus) return;
  throw UsageError(c10::str("--ranks is ", ranks, ", but there ", gpus == 1 ? "is " : "are ", gpus,
                            gpus == 1 ? " GPU" : " GPUs", ", and ranks cannot share one; ",
                            kOneRankPerGpu));
}

}  // namespace tessera
