#include "engine/memory_check.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <map>

#include "engine/optim/opaque.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera {
namespace {

constexpr int64_t kFloatBytes = 4;
/// Units' worth of gradients that wait, travel and are boxed at once.
constexpr int64_t kUnitsOfBuffers = 4;
/// With swap files, the store makes four swap buffers beside each one for the device.
constexpr int64_t kChunksPerBuffer = 5;

/// One rank's bytes.
struct Needs {
  void add(const offload::Placement& placement, int64_t bytes) {
    (placement.file              ? files[placement.file.get()]
     : placement.device.is_cpu() ? host
                                 : device) += bytes;
  }

  int64_t host = 0;
  int64_t device = 0;
  std::map<const offload::SwapFile*, int64_t> files = {};
};

int64_t width_of(at::ScalarType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }

Needs needs_of(const zero::Plan& plan, const offload::StoreOptions& store,
               std::span<const zero::PlannedUnit> units, std::span<const Outlook> outlooks,
               bool accumulates, int local_ranks) {
  Needs needs;
  int64_t largest_bytes = 0;
  for (const auto& [layout, unit] : units) {
    largest_bytes = std::max(largest_bytes, layout.numel * width_of(unit.dtype));
    for (size_t i = 0; i < layout.items.size(); ++i) {
      const Outlook& outlook = outlooks[layout.items[i]];
      const int64_t whole = layout.ranges[i].size();
      const int64_t owned = unit.shards_state ? whole / unit.ranks : whole;
      if (outlook.needs_weights) {
        needs.add(unit.weights, (unit.shards_weights ? owned : whole) * width_of(unit.dtype));
      }
      if (!outlook.trains) continue;
      needs.add(unit.gradients, owned * width_of(unit.gradient_dtype));
      if (accumulates && !plan.shards_gradients()) {
        needs.add({plan.device}, (whole - owned) * width_of(unit.gradient_dtype));
      }
      if (unit.dtype != at::kFloat) needs.add(unit.state, owned * kFloatBytes);
      if (outlook.opaque) {
        // At every stage, one rank steps each tensor, with a copy of its master and its gradient.
        const at::Device device = optim::opaque_device(plan);
        const int sharers = outlook.spread ? unit.ranks : device.is_cpu() ? local_ranks : 1;
        needs.add({device}, whole / sharers * kFloatBytes * (outlook.state_arrays + 2));
      } else {
        needs.add(unit.state, owned * kFloatBytes * outlook.state_arrays);
      }
    }
  }
  needs.add({plan.device},
            largest_bytes + std::min(largest_bytes, plan.unit_numel) * kUnitsOfBuffers);
  if (!needs.files.empty())
    needs.host += kChunksPerBuffer * store.buffer_count * store.chunk_numel * kFloatBytes;
  return needs;
}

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

}  // namespace

std::vector<Outlook> first_outlooks(const Inventory& inventory,
                                    std::span<const optim::Recipe> recipes) {
  std::vector<Outlook> outlooks(inventory.parameters().size());
  for (const optim::Recipe& recipe : recipes) {
    const auto& configured = recipe.settings.optimizer;
    const auto* rule = configured ? std::get_if<kernels::Rule>(&configured->algorithm) : nullptr;
    for (const size_t index : recipe.members) {
      outlooks[index].trains = inventory.parameters()[index].tensor.requires_grad();
      outlooks[index].state_arrays = rule != nullptr ? kernels::state_arrays(*rule) : 0;
    }
  }
  return outlooks;
}

std::vector<Outlook> last_outlooks(zero::Shards& shards, optim::Optimizers& optimizers,
                                   const Freezer& freezer) {
  std::vector<Outlook> outlooks;
  for (const zero::Parameter& parameter : shards.parameters()) {
    Outlook& outlook = outlooks.emplace_back(Outlook{.needs_weights = false});
    const std::optional<optim::Seat>& seat = optimizers.seat(parameter.index);
    if (!seat) continue;
    optim::Managed& managed = optimizers.all()[seat->optimizer];
    outlook.trains = parameter.tensor.requires_grad() || freezer.thaws().contains(parameter.index);
    outlook.opaque = managed.opaque() != nullptr;
    outlook.spread = !outlook.opaque || managed.opaque()->spreads();
    outlook.state_arrays = outlook.opaque ? 1 : kernels::state_arrays(managed.rule(seat->group));
  }
  return outlooks;
}

void check_memory(const config::Settings& settings, const zero::Plan& plan,
                  const offload::StoreOptions& store, std::span<const zero::PlannedUnit> units,
                  std::span<const Outlook> outlooks, int local_ranks, int64_t host_bytes_freed) {
  Needs needs =
      needs_of(plan, store, units, outlooks, settings.batch.accumulation > 1, local_ranks);
  require_room("host memory", needs.host - host_bytes_freed, local_ranks,
               offload::available_host_bytes(),
               "use a higher ZeRO stage, more machines, or offload to NVMe");

  std::map<std::string, int64_t> folders;
  for (const auto& [placement, offload] :
       {std::pair(&plan.offloaded_state, &settings.zero.offload_optimizer),
        std::pair(&plan.offloaded_weights, &settings.zero.offload_param)}) {
    if (*placement && (*placement)->file) {
      folders[offload->nvme_path] += needs.files[(*placement)->file.get()];
    }
  }
  for (const auto& [folder, bytes] : folders) {
    require_room("disk in " + folder, bytes, local_ranks, offload::free_disk_bytes(folder),
                 "free some, or point nvme_path at a larger disk");
  }

  if (!plan.device.is_cuda()) return;
  // Against all of it, since LibTorch's cache and the model's first copy hold some for now.
  const auto total =
      static_cast<int64_t>(at::accelerator::getMemoryInfo(plan.device.index()).second);
  require_room("device memory", needs.device, 1, total,
               "use a higher ZeRO stage, more ranks, bf16, or offload");
}

}  // namespace tessera
