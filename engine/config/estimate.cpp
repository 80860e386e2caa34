#include "engine/config/estimate.h"

#include <algorithm>
#include <cmath>

namespace tessera::config {
namespace {

MemoryTier resting_tier(const OffloadSettings& offload, MemoryTier compute) {
  if (offload.device == OffloadDevice::none) return compute;
  return offload.device == OffloadDevice::cpu ? MemoryTier::host : MemoryTier::nvme;
}

}  // namespace

bool ModelSize::add_trained(int64_t numel, const std::optional<OptimizerSettings>& optimizer) {
  trained += numel;
  if (!optimizer || std::holds_alternative<RegisteredSettings>(optimizer->algorithm)) return false;
  if (const auto* rule = std::get_if<kernels::Rule>(&optimizer->algorithm)) {
    state_elements += numel * kernels::state_spec(*rule).buffers();
  } else {
    opaque_elements += numel * (std::holds_alternative<MuonSettings>(optimizer->algorithm) ? 1 : 2);
  }
  return true;
}

decltype(MemoryReport::use) estimate_memory(const Settings& settings, const ModelSize& model,
                                            int ranks, MemoryTier compute) {
  decltype(MemoryReport::use) use = {};
  const auto add = [&](MemoryKind kind, MemoryTier tier, int64_t bytes) {
    MemoryUse& cell = use[static_cast<size_t>(kind)][static_cast<size_t>(tier)];
    cell.peak_bytes = cell.bytes += bytes;
  };
  const ZeroSettings& zero = settings.zero;
  const PrecisionSettings& precision = settings.precision;
  const auto held = [&](int64_t elements, int sharded_from_stage) {
    const int sharers = sharded_from_stage == 0 ? ranks : zero.shard_size.value_or(ranks);
    return zero.stage >= sharded_from_stage ? (elements + sharers - 1) / sharers : elements;
  };
  add(MemoryKind::weights, resting_tier(zero.offload_param, compute),
      held(model.parameters - model.persistent, 3) * element_bytes(precision.weights));
  add(MemoryKind::weights, compute, model.persistent * element_bytes(precision.weights));
  if (const std::optional<int> sharers = zero.secondary_shard_size) {
    const bool is_offloaded =
        zero.offload_param.device != OffloadDevice::none && !zero.auto_placement;
    add(MemoryKind::weights, is_offloaded ? MemoryTier::host : compute,
        (model.parameters - model.persistent) / *sharers * element_bytes(precision.weights));
  }

  const int64_t owned = held(model.trained, 1);
  const auto add_owned = [&](MemoryKind kind, MemoryTier tier, int64_t bytes, int narrowing = 1) {
    const int64_t offloaded =
        std::llround(zero.offload_optimizer.ratio * static_cast<double>(bytes));
    add(kind, tier, offloaded / narrowing);
    add(kind, compute, bytes - offloaded);
  };
  const MemoryTier state_tier = resting_tier(zero.offload_optimizer, compute);
  const bool mixed = element_bytes(precision.weights) == 2;
  const auto times = [](double bytes, int64_t elements) {
    return std::llround(bytes * static_cast<double>(elements));
  };
  if (mixed)
    add_owned(MemoryKind::masters, state_tier, times(precision.state.master_bytes(), owned));
  const double moment_bytes = precision.weights == Dtype::fp64 ? 8 : precision.state.moment_bytes();
  const auto state_bytes = [&](int64_t elements, int sharded_from_stage) {
    const double buffers =
        static_cast<double>(elements) / static_cast<double>(std::max<int64_t>(1, model.trained));
    return times(moment_bytes, times(buffers, held(model.trained, sharded_from_stage)));
  };
  add_owned(MemoryKind::optimizer_state, state_tier, state_bytes(model.state_elements, 1));
  // An opaque optimizer's tensors are spread over the ranks at every stage, and any offload keeps
  // all of its state on the host.
  add(MemoryKind::optimizer_state, state_tier == compute ? compute : MemoryTier::host,
      state_bytes(model.opaque_elements, 0));

  // Gradients follow the state, but to NVMe only at stage 3.
  const int64_t gradient_bytes = element_bytes(precision.accumulation);
  const bool stay_in_memory = state_tier == MemoryTier::nvme && zero.stage < 3;
  const MemoryTier gradient_tier = stay_in_memory ? MemoryTier::host : state_tier;
  // See Note [Gradients that leave the device].
  const bool land = gradient_tier == MemoryTier::host && compute == MemoryTier::device &&
                    zero.stage > 0 && settings.batch.accumulation == 1 &&
                    precision.accumulation == Dtype::fp32 && model.opaque_elements == 0;
  add_owned(MemoryKind::gradients, zero.stage == 0 ? compute : gradient_tier,
            owned * gradient_bytes, land && mixed ? 2 : 1);
  // Below stage 2, the other ranks' shards wait here for the end of the window.
  if (zero.stage < 2 && settings.batch.managed_accumulation && settings.batch.accumulation > 1) {
    add(MemoryKind::gradients, compute, (model.trained - owned) * gradient_bytes);
  }
  return use;
}

decltype(MemoryReport::use) estimate_memory(const Settings& settings, int64_t parameters, int ranks,
                                            MemoryTier compute) {
  ModelSize model{.parameters = parameters};
  if (!model.add_trained(parameters, settings.optimizers.at(0).optimizer)) {
    model.state_elements = parameters * kernels::state_spec(kernels::Adam()).buffers();
  }
  return estimate_memory(settings, model, ranks, compute);
}

}  // namespace tessera::config
