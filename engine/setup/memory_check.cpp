#include "engine/setup/memory_check.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <map>

#include "engine/deferred/recipes.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// Units' worth of gradients that wait, travel and are boxed at once.
constexpr int64_t kUnitsOfBuffers = 4;

void require_room(const std::string& where, int64_t each, int ranks, int64_t available,
                  const char* remedy) {
  if (each * ranks <= available) return;
  const auto gib = [](int64_t bytes) {
    return std::round(static_cast<double>(bytes) / (1 << 30) * 10) / 10;
  };
  throw UsageError(
      c10::str("this model and config need ", each * ranks, " bytes (", gib(each * ranks),
               " GiB) of ", where, ranks > 1 ? c10::str(" for ", ranks, " local ranks") : "",
               ", and ", available, " bytes (", gib(available), " GiB) are available; ", remedy));
}

void add_buffers(MemoryReport& needs, at::Device device, int64_t bytes) {
  needs.use[static_cast<size_t>(MemoryKind::buffers)][static_cast<size_t>(offload::tier_of(device))]
      .bytes += bytes;
}

MemoryReport needs_of(const config::Settings& settings, const ShardingPlan& sharding,
                      const config::ModelSize& given, int ranks) {
  const zero::Plan& plan = sharding.plan;
  config::ModelSize size = given;
  int64_t largest_bytes = 0;
  for (const auto& [layout, unit] : sharding.units) {
    const auto width = static_cast<int64_t>(c10::elementSize(unit.dtype));
    largest_bytes = std::max(largest_bytes, layout.numel * width);
    if (!plan.shards_weights() || unit.shards_weights || size.parameters == 0) continue;
    for (const offload::Range& range : layout.ranges) size.persistent += range.size();
  }
  MemoryReport needs{
      .use = config::estimate_memory(settings, size, ranks, offload::tier_of(plan.device))};
  add_buffers(needs, plan.device,
              largest_bytes + std::min(largest_bytes, plan.unit_numel) * kUnitsOfBuffers);
  if (plan.uses_files()) {
    const offload::OffloadOptions& options = sharding.offload;
    add_buffers(needs, at::kCPU,
                (1 + options.arrays_per_chunk) * options.buffer_count * options.chunk_numel *
                    options.widest_element_bytes);
  }
  return needs;
}

/// The ranks of one machine share its memory and its disks.
void require_fit(const config::Settings& settings, const MemoryReport& needs, at::Device device,
                 int local_ranks) {
  std::array<int64_t, kMemoryTiers> totals{};
  for (const auto& kind : needs.use) {
    for (size_t tier = 0; tier < kMemoryTiers; ++tier) totals.at(tier) += kind.at(tier).bytes;
  }
  const auto on = [&](MemoryTier tier) { return totals.at(static_cast<size_t>(tier)); };
  require_room("host memory", on(MemoryTier::host), local_ranks, offload::available_host_bytes(),
               "use a higher ZeRO stage, more machines, or offload to NVMe");

  const int64_t swapped_weights = needs.of(MemoryKind::weights, MemoryTier::nvme).bytes;
  std::map<std::string, int64_t> folders;
  folders[settings.zero.offload_param.nvme_path] += swapped_weights;
  folders[settings.zero.offload_optimizer.nvme_path] += on(MemoryTier::nvme) - swapped_weights;
  for (const auto& [folder, bytes] : folders) {
    if (bytes == 0) continue;
    require_room("disk in " + folder, bytes, local_ranks, offload::free_disk_bytes(folder),
                 "free some, or point nvme_path at a larger disk");
  }

  if (!device.is_cuda()) return;
  // Against all of it, since LibTorch's cache and the model's first copy hold some for now.
  const auto total = static_cast<int64_t>(at::accelerator::getMemoryInfo(device.index()).second);
  require_room("device memory", on(MemoryTier::device), 1, total,
               "use a higher ZeRO stage, more ranks, bf16, or offload");
}

}  // namespace

config::ModelSize size_of(const Model& model, std::span<const optim::OptimizerSpec> specs) {
  config::ModelSize size;
  for (const ModelTensor& each : model.parameters()) size.parameters += each.tensor.numel();
  for (const optim::OptimizerSpec& spec : specs) {
    for (const size_t index : spec.members) {
      const at::Tensor& tensor = model.parameters()[index].tensor;
      if (tensor.requires_grad()) size.add_trained(tensor.numel(), spec.settings.optimizer);
    }
  }
  return size;
}

int64_t host_bytes_of(const Model& model) {
  int64_t bytes = 0;
  for (const ModelTensor& each : model.parameters()) {
    if (!each.tensor.is_cpu() || deferred::is_deferred(each.tensor)) continue;
    bytes += static_cast<int64_t>(each.tensor.nbytes());
  }
  return bytes;
}

void check_memory(const config::Settings& settings, const ShardingPlan& sharding,
                  const zero::Ranks& ranks, const config::ModelSize& size,
                  int64_t host_bytes_freed) {
  MemoryReport needs = needs_of(settings, sharding, size, ranks.size());
  add_buffers(needs, at::kCPU, -host_bytes_freed);
  require_fit(settings, needs, sharding.plan.device, ranks.local_size());
}

void check_memory(const config::Settings& settings, const ShardingPlan& sharding,
                  optim::Optimizers& optimizers) {
  const zero::Ranks& ranks = optimizers.shards().ranks();
  const at::Device stepping_device = optim::opaque_device(sharding.plan);
  config::ModelSize size;
  int64_t stepped_elements = 0;
  for (size_t index = 0; index < optimizers.model().parameters().size(); ++index) {
    const ModelTensor& parameter = optimizers.model().parameters()[index];
    const std::optional<optim::GroupIndex>& place = optimizers.group_of(index);
    if (!place || !(parameter.tensor.requires_grad() || parameter.unfreeze_at)) continue;
    optim::EngineOptimizer& managed = optimizers.all()[place->optimizer];
    const int64_t numel = parameter.tensor.numel();
    size.trained += numel;
    if (managed.opaque() == nullptr) {
      size.state_elements += numel * kernels::state_spec(managed.rule(place->group)).buffers();
      continue;
    }
    // The one rank that steps a tensor has a copy of its master and its gradient, and some state.
    const int sharers = managed.opaque()->spreads() ? ranks.size()
                        : stepping_device.is_cpu()  ? ranks.local_size()
                                                    : 1;
    stepped_elements += 3 * numel / sharers;
  }
  MemoryReport needs = needs_of(settings, sharding, size, ranks.size());
  add_buffers(needs, stepping_device, stepped_elements * sharding.offload.widest_element_bytes);
  require_fit(settings, needs, sharding.plan.device, ranks.local_size());
}

}  // namespace tessera
