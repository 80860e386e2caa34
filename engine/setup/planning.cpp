#include "engine/setup/planning.h"

#include <algorithm>
#include <map>
#include <set>

#include "engine/deferred/recipes.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera {
namespace {

// By default a model is cut into this many units, within limits that keep collectives efficient
// and buffers small.
constexpr int64_t kUnitsPerModel = 32;
constexpr int64_t kSmallestUnit = 1 << 18;
constexpr int64_t kLargestUnit = 1 << 23;
/// An exchange over TCP takes milliseconds however little it moves, so there a model has fewer
/// units unless they are this large anyway.
constexpr int64_t kUnitsOverTcp = 6;
constexpr int64_t kAmpleUnitOverTcp = 1 << 22;
/// Chunks are a multiple of this, which keeps swap files aligned in every dtype.
constexpr int64_t kChunkStep = offload::SwapFile::kAlignment / 2;
/// The same for arrays of bytes, and for the exponents of their blocks.
constexpr int64_t kCompactChunkStep = offload::SwapFile::kAlignment * kernels::kBlockNumel;
constexpr int64_t kLargestChunk = 1 << 21;

/// A size in the config is an upper limit, and 0 sets none.
int64_t capped(int64_t size, std::initializer_list<std::optional<int64_t>> limits) {
  for (const std::optional<int64_t>& limit : limits) {
    if (limit.value_or(0) > 0) size = std::min(size, *limit);
  }
  return size;
}

std::shared_ptr<offload::SwapFile> swap_file_in(const std::string& folder,
                                                const config::AioSettings& aio) {
  return std::make_shared<offload::SwapFile>(
      offload::SwapOptions{.folder = folder,
                           .block_bytes = aio.block_size,
                           .queue_depth = static_cast<int>(aio.queue_depth),
                           .threads = static_cast<int>(aio.intra_op_parallelism),
                           .single_submit = aio.single_submit,
                           .overlap_events = aio.overlap_events});
}

std::optional<offload::Placement> placement_of(const config::OffloadSettings& offload,
                                               const config::AioSettings& aio) {
  if (offload.device == config::OffloadDevice::none) return {};
  if (offload.device == config::OffloadDevice::cpu) return offload::Placement{};
  return offload::Placement{.file = swap_file_in(offload.nvme_path, aio)};
}

/// The config's limits hold for tensors of any size, and the defaults make way for large ones.
void plan_gathering(const config::ZeroSettings& zero, std::span<const zero::PlannedUnit> units,
                    zero::Plan& plan) {
  int64_t largest = plan.unit_numel;
  for (const auto& [layout, unit] : units) {
    if (unit.shards_weights) largest = std::max(largest, layout.numel);
  }
  const int64_t usual = zero::kUnitsAhead * plan.unit_numel;
  plan.prefetch_numel = zero.prefetch_bucket_size.value_or(usual);
  plan.large_prefetch_numel = zero.prefetch_bucket_size.value_or(zero::kUnitsAhead * largest);
  plan.keep_numel = zero.max_reuse_distance.value_or(usual);
  plan.large_keep_numel = zero.max_reuse_distance.value_or(std::max(usual, largest));
  if (const std::optional<int64_t> live = zero.max_live_parameters) {
    plan.prefetch_numel = std::min(plan.prefetch_numel, *live / 2);
    plan.large_prefetch_numel = std::min(plan.large_prefetch_numel, *live / 2);
    plan.keep_numel = plan.large_keep_numel =
        std::min(zero.max_reuse_distance.value_or(*live), *live - plan.large_prefetch_numel);
  }
}

at::ScalarType dtype_of(const ModelTensor& parameter, const config::PrecisionSettings& precision) {
  if (precision.weights == config::Dtype::fp64) {
    return offload::full_precision(parameter.tensor.scalar_type());
  }
  return parameter.with_statistics ? at::kFloat : scalar_type(precision.weights);
}

/// `trains` says of each parameter whether it is expected to.
std::vector<zero::ParameterSpec> specify(const config::Settings& settings, const Model& model,
                                         const std::vector<bool>& trains,
                                         std::span<const std::optional<zero::FlatPlace>> flat,
                                         const LogSink& log) {
  const config::ZeroSettings& zero = settings.zero;
  model.select(zero.units,
               [&](const std::string& miss) { log(LogLevel::warning, "tessera.units: " + miss); });
  int64_t persistence_left = zero.model_persistence_threshold.value_or(INT64_MAX);
  const auto persists = [&](int64_t numel) {
    if (zero.stage < 3 || numel > std::min(zero.param_persistence_threshold, persistence_left)) {
      return false;
    }
    persistence_left -= numel;
    return true;
  };
  // A flat group is one unit, so it counts as one tensor.
  std::set<std::string> groups_that_train;
  std::map<std::string, bool> groups_persist;
  for (size_t index = 0; index < flat.size(); ++index) {
    if (!flat[index]) continue;
    if (trains[index]) groups_that_train.insert(flat[index]->group);
    if (flat[index]->offset == 0)
      groups_persist[flat[index]->group] = persists(flat[index]->group_numel);
  }
  std::vector<zero::ParameterSpec> specs;
  for (const ModelTensor& parameter : model.parameters()) {
    const size_t index = specs.size();
    const std::optional<zero::FlatPlace>& place = flat[index];
    zero::ParameterSpec spec{
        .name = parameter.name(),
        .tensor = parameter.tensor,
        .dtype = dtype_of(parameter, settings.precision),
        .frozen = place ? !groups_that_train.contains(place->group) : !trains[index],
        .persistent = place ? groups_persist[place->group] : persists(parameter.tensor.numel()),
        .keep_storage = model.has_own_storage(index) && !deferred::is_deferred(parameter.tensor),
        .flat = place};
    for (const std::string& pattern : zero.units) {
      if (!spec.unit) spec.unit = fitting_part(pattern, spec.name);
    }
    specs.push_back(std::move(spec));
  }
  return specs;
}

zero::Partition shard_groups_of(const config::ZeroSettings& zero,
                                const zero::HostTransport& transport) {
  if (!zero.shards_by_machine)
    return transport.everyone().subdivided(zero.shard_size.value_or(transport.size()));
  const zero::Partition& machines = transport.machines();
  for (int machine = 1; machine < machines.part_count(); ++machine) {
    const std::span<const int> first = machines.members_of(0), other = machines.members_of(machine);
    if (other.size() == first.size()) continue;
    throw UsageError(c10::str("tessera.shard_size is \"node\", but the node of rank 0 has ",
                              first.size(), " ranks and that of rank ", other[0], " has ",
                              other.size(), "; start as many on each, or give a number"));
  }
  return machines;
}

zero::Plan make_plan(const config::Settings& settings, at::Device device,
                     const zero::HostTransport& transport,
                     std::span<const zero::ParameterSpec> parameters, const LogSink& log) {
  const config::ZeroSettings& zero = settings.zero;
  zero::Plan plan{.stage = zero.stage,
                  .shard_groups = shard_groups_of(zero, transport),
                  .device = device,
                  .accumulation = settings.precision.weights == config::Dtype::fp64
                                      ? at::kFloat
                                      : scalar_type(settings.precision.accumulation),
                  .state_format = settings.precision.state,
                  .rounding_seed = settings.precision.rounding_seed,
                  .offloaded_state = placement_of(zero.offload_optimizer, zero.aio),
                  .offload_ratio = zero.offload_optimizer.ratio,
                  .offloaded_weights = placement_of(zero.offload_param, zero.aio),
                  .overlap = zero.overlap_comm,
                  .overlaps_update = zero.overlap_update && !settings.synchronous,
                  .caches_cpu_memory = settings.recycle_memory};
  if (const std::string& folder = zero.offload_optimizer.nvme_path;
      zero.auto_placement && !folder.empty()) {
    plan.spill_file = swap_file_in(folder, zero.aio);
  }
  if (const std::optional<int> size = zero.secondary_shard_size)
    plan.secondary_groups = plan.shard_groups.subdivided(*size);
  if (const auto dtype = settings.precision.communication) plan.communication = scalar_type(*dtype);

  int64_t numel = 0;
  for (const zero::ParameterSpec& each : parameters) numel += each.tensor.numel();
  int64_t usual = std::clamp(numel / kUnitsPerModel, kSmallestUnit, kLargestUnit);
  if (device.is_cpu() && transport.size() > 1 && !transport.shares_memory(/*tag=*/0)) {
    usual = std::max(usual, std::min(numel / kUnitsOverTcp, kAmpleUnitOverTcp));
  }
  plan.unit_numel =
      capped(zero.unit_size.value_or(usual), {zero.reduce_bucket_size, zero.allgather_bucket_size});
  if (plan.shards_weights()) {
    // A unit is prefetched whole or not at all.
    if (!zero.unit_size) {
      plan.unit_numel =
          capped(plan.unit_numel, {zero.prefetch_bucket_size, zero.max_live_parameters});
    }
    if (settings.precision.autocast) {
      log(LogLevel::notice,
          c10::str("at stage 3, torch_autocast keeps a 16-bit copy of each weight from forward to ",
                   "backward, up to ", 2 * numel, " bytes per rank; bf16.enabled or ",
                   "tessera::checkpoint avoids that"));
    }
  }
  return plan;
}

offload::OffloadOptions offload_options(const config::Settings& settings, const zero::Plan& plan) {
  const config::ZeroSettings& zero = settings.zero;
  offload::OffloadOptions options{.device = plan.device,
                                  .pin_memory = false,
                                  .buffer_count = 2,
                                  .synchronous = settings.synchronous};
  for (const config::OffloadSettings* offload : {&zero.offload_optimizer, &zero.offload_param}) {
    if (offload->device == config::OffloadDevice::none) continue;
    options.pin_memory |= offload->pin_memory;
    options.buffer_count = std::max(options.buffer_count, offload->buffer_count);
  }
  const int64_t chunk = capped(std::min(kLargestChunk, plan.unit_numel),
                               {zero.sub_group_size, zero.offload_param.buffer_size});
  if (settings.precision.weights == config::Dtype::fp64)
    options.widest_element_bytes = sizeof(double);
  if (plan.state_format.moment_bits == 8) options.arrays_per_chunk += 3;  // Exponents and weights.
  const bool has_bytes = plan.state_format.master_bits == 24 || plan.state_format.moment_bits == 8;
  const int64_t step = has_bytes && chunk >= kCompactChunkStep ? kCompactChunkStep : kChunkStep;
  options.chunk_numel = std::max(step, chunk / step * step);
  return options;
}

int default_threads(const zero::Plan& plan, const zero::Ranks& ranks) {
  const int cores = std::max(1, offload::usable_cores() / ranks.sharers_of_cores());
  // The thread that launches the forward should not have to share a core with the update.
  const bool shares = plan.overlaps_update && plan.offloaded_state && !plan.device.is_cpu();
  return shares && cores >= 4 ? cores - 1 : cores;
}

}  // namespace

at::ScalarType scalar_type(config::Dtype dtype) {
  if (dtype == config::Dtype::fp64) return at::kDouble;
  if (dtype == config::Dtype::fp32) return at::kFloat;
  return dtype == config::Dtype::bf16 ? at::kBFloat16 : at::kHalf;
}

void adopt_fp64(const Model& model, config::PrecisionSettings& precision, const LogSink& log) {
  using config::Dtype;
  const ModelTensor* wide = model.first_fp64_parameter();
  if (wide == nullptr) return;
  if (precision.weights != Dtype::fp32) {
    throw UsageError("the parameter \"" + wide->name() + "\" is Double, and the config asks for " +
                     "16-bit weights; turn off bf16.enabled and fp16.enabled to train in fp64, " +
                     "or convert the model to Float");
  }
  if (precision.state.moment_bits != 32) {
    throw UsageError("the parameter \"" + wide->name() + "\" is Double, and tessera.moment_bits " +
                     "cannot work in fp64; remove that key, or convert the model to Float");
  }
  if (precision.accumulation != Dtype::fp32 || precision.communication || precision.buffers) {
    log(LogLevel::notice,
        "the model has fp64 parameters, so data_types and communication_data_type have no effect");
  }
  precision.weights = precision.accumulation = Dtype::fp64;
  precision.communication = precision.buffers = std::nullopt;
}

at::ScalarType main_dtype(const Model& model, const config::PrecisionSettings& precision) {
  if (precision.weights != config::Dtype::fp64) return scalar_type(precision.weights);
  int64_t lead = 0;
  for (const ModelTensor& each : model.parameters()) {
    lead += each.tensor.scalar_type() == at::kDouble ? each.tensor.numel() : -each.tensor.numel();
  }
  return lead >= 0 ? at::kDouble : at::kFloat;
}

ShardingPlan plan_sharding(const config::Settings& settings, const Model& model,
                           std::span<const optim::OptimizerSpec> optimizers,
                           std::span<const std::optional<zero::FlatPlace>> flat, at::Device device,
                           zero::Ranks& ranks, int threads, const LogSink& log) {
  std::vector<bool> trains(model.parameters().size());
  for (const optim::OptimizerSpec& each : optimizers) {
    for (const size_t index : each.members) {
      trains[index] = model.parameters()[index].tensor.requires_grad();
    }
  }
  ShardingPlan sharding;
  sharding.parameters = specify(settings, model, trains, flat, log);
  sharding.plan = make_plan(settings, device, ranks.transport(), sharding.parameters, log);
  sharding.units = zero::plan_units(sharding.parameters, sharding.plan);
  if (sharding.plan.shards_weights()) plan_gathering(settings.zero, sharding.units, sharding.plan);
  sharding.offload = offload_options(settings, sharding.plan);
  sharding.offload.threads = threads > 0 ? threads : default_threads(sharding.plan, ranks);
  sharding.offload.log = log;
  return sharding;
}

}  // namespace tessera
