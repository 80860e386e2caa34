#include "engine/config/estimate.h"

#include <cmath>

namespace tessera::config {
namespace {

int64_t element_bytes(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

int64_t state_arrays(const std::optional<OptimizerSettings>& optimizer) {
  if (optimizer && std::holds_alternative<MuonSettings>(optimizer->algorithm)) return 1;
  const auto* rule = optimizer ? std::get_if<kernels::Rule>(&optimizer->algorithm) : nullptr;
  if (rule == nullptr) return 2;
  int64_t arrays = 0;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (kernels::state_name(*rule, slot) != nullptr) ++arrays;
  }
  return arrays;
}

MemoryTier resting_tier(const OffloadSettings& offload, MemoryTier compute) {
  if (offload.device == OffloadDevice::none) return compute;
  return offload.device == OffloadDevice::cpu ? MemoryTier::host : MemoryTier::nvme;
}

}  // namespace

decltype(MemoryReport::use) estimate_memory(const Settings& settings, int64_t parameters, int ranks,
                                            MemoryTier compute) {
  decltype(MemoryReport::use) use = {};
  const auto add = [&](MemoryKind kind, MemoryTier tier, int64_t bytes) {
    MemoryUse& cell = use[static_cast<size_t>(kind)][static_cast<size_t>(tier)];
    cell.peak_bytes = cell.bytes += bytes;
  };
  const ZeroSettings& zero = settings.zero;
  const auto held = [&](int sharded_from_stage) {
    return zero.stage >= sharded_from_stage ? (parameters + ranks - 1) / ranks : parameters;
  };
  const PrecisionSettings& precision = settings.precision;
  const MemoryTier weights_tier = resting_tier(zero.offload_param, compute);
  add(MemoryKind::weights, weights_tier, held(3) * element_bytes(precision.weights));

  const int64_t gradient_bytes = element_bytes(precision.accumulation);
  if (zero.stage < 2) add(MemoryKind::gradients, compute, parameters * gradient_bytes);
  const auto add_updated = [&](MemoryTier tier, int64_t elements) {
    if (precision.weights != Dtype::fp32 || tier != weights_tier) {
      add(MemoryKind::masters, tier, 4 * elements);
    }
    add(MemoryKind::optimizer_state, tier,
        4 * elements * state_arrays(settings.optimizers.at(0).optimizer));
    // A gradient shard rests where its update runs.
    const MemoryTier updater = tier == MemoryTier::nvme ? MemoryTier::host : tier;
    if (zero.stage >= 2) add(MemoryKind::gradients, updater, elements * gradient_bytes);
  };
  const int64_t offloaded =
      std::llround(zero.offload_optimizer.ratio * static_cast<double>(held(1)));
  add_updated(resting_tier(zero.offload_optimizer, compute), offloaded);
  add_updated(compute, held(1) - offloaded);
  return use;
}

}  // namespace tessera::config
