#include "zero/shards.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "offload/compute.h"
#include "offload/host/heap.h"
#include "offload/host_copy.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {
namespace {

at::Tensor segment(const Parameter& parameter, const at::Tensor& flat, Range part) {
  return flat.narrow(0, part.begin - parameter.range.begin, part.size());
}

/// What stays on the device is updated at once, so it is best the part that forward needs first,
/// and the persistent weights, whose update is never overlapped.
void offload_state(std::span<PlannedUnit> units, std::span<const ParameterSpec> parameters,
                   const Plan& plan) {
  double trained = 0;
  for (const ParameterSpec& each : parameters) {
    if (!each.frozen) trained += static_cast<double>(each.tensor.numel());
  }
  double offloaded = 0;
  for (const bool persistent : {false, true}) {
    for (auto unit = units.rbegin(); unit != units.rend(); ++unit) {
      const ParameterSpec& first = parameters[unit->layout.items.front()];
      if (first.persistent != persistent) continue;
      if (!first.frozen && offloaded >= plan.offload_ratio * trained) continue;
      UnitPlacement& placement = unit->plan.placement;
      placement.state = *plan.offloaded_state;
      placement.gradients = plan.shards_weights() ? placement.state : offload::Placement{};
      for (const Range& range : unit->layout.ranges) {
        if (!first.frozen) offloaded += static_cast<double>(range.size());
      }
    }
  }
}

kernels::StateFormat format_of(const ParameterSpec& parameter, kernels::StateFormat format) {
  if (c10::elementSize(parameter.dtype) > 2) format.master_bits = 32;
  // The parameters of a flat group do not start with a block.
  if (parameter.flat && format.moment_bits == 8) format.moment_bits = 16;
  return format;
}

}  // namespace

std::vector<PlannedUnit> plan_units(std::span<const ParameterSpec> parameters, const Plan& plan) {
  const Partition& groups = plan.shard_groups;
  std::vector<LayoutItem> items;
  for (const ParameterSpec& each : parameters) {
    const int family = static_cast<int>(each.dtype) * 4 + each.frozen * 2 + each.persistent;
    items.push_back({each.name, each.tensor.numel(), family, each.unit, each.flat});
  }
  std::vector<PlannedUnit> units;
  for (UnitLayout& layout : lay_out(items, plan.unit_numel, groups.size())) {
    const ParameterSpec& first = parameters[layout.items.front()];
    UnitPlan unit{.dtype = first.dtype,
                  .gradient_dtype = first.dtype == at::kDouble ? at::kDouble : plan.accumulation,
                  .rank = groups.place(),
                  .ranks = groups.size(),
                  .is_replica = groups.part() > 0,
                  .shards_state = plan.shards_state(),
                  .shards_weights = plan.shards_weights() && !first.persistent,
                  .placement = {{plan.device}, {plan.device}, {plan.device}},
                  .format = format_of(first, plan.state_format)};
    if (unit.shards_weights && plan.offloaded_weights) {
      unit.placement.weights = *plan.offloaded_weights;
    }
    if (const auto& secondary = plan.secondary_groups; secondary && unit.shards_weights) {
      const int64_t size = layout.numel / secondary->size();
      unit.secondary_shard = {secondary->place() * size, (secondary->place() + 1) * size};
      unit.secondary_device = unit.placement.weights.device;
    }
    units.push_back({std::move(layout), std::move(unit)});
  }
  if (plan.offloaded_state) offload_state(units, parameters, plan);
  return units;
}

Shards::Shards(Ranks& ranks, Plan plan, offload::OffloadContext& context)
    : ranks_(ranks),
      plan_(std::move(plan)),
      context_(context),
      communicator_(ranks, plan_, context) {}

void Shards::fill(std::span<const ParameterSpec> specs, std::span<const PlannedUnit> units,
                  const Source& source) {
  for (const ParameterSpec& spec : specs) {
    parameters_.emplace_back(spec.name, spec.tensor);
    parameters_.back().index = parameters_.size() - 1;
  }
  for (const auto& [layout, plan] : units) {
    Unit& unit = units_.emplace_back(context_, layout, plan);
    offload::trim_heap_after(unit.bytes());
    std::vector<at::Tensor> values(layout.items.size());
    for (size_t i = 0; i < layout.items.size(); ++i) {
      Parameter& parameter = *unit.parameters.emplace_back(&parameters_[layout.items[i]]);
      parameter.unit = &unit;
      parameter.range = layout.ranges[i];
      const std::optional<FlatPlace>& flat = specs[parameter.index].flat;
      parameter.reach = flat && flat->offset == 0 ? flat->group_numel : parameter.range.size();
      if (ranks_.rank() != 0) continue;
      values[i] = parameter.flatten(source(parameter)).to(at::kCPU).to(plan.dtype);
    }
    ranks_.order().run_collectives("the first weights of " + unit.name(), [&] {
      for (size_t i = 0; i < values.size(); ++i) {
        distribute_values(*unit.parameters[i], 0, values[i], at::dtype(unit.plan().dtype));
      }
      all_gather_weights(unit);
      context_.finish();
    });
    for (Parameter* parameter : unit.parameters) {
      parameter->take_over(at::dtype(plan.dtype).device(plan_.device),
                           specs[parameter->index].keep_storage);
      if (!plan.shards_weights) parameter->bind(unit.weights()[unit.whole()]);
    }
  }
}

void Shards::adopt(Parameter& parameter, const at::Tensor& whole) {
  if (parameter.tensor.sizes() != at::IntArrayRef(parameter.sizes)) {
    throw UsageError(c10::str("the parameter \"", parameter.name, "\" changed its shape from ",
                              at::IntArrayRef(parameter.sizes), " to ", parameter.tensor.sizes(),
                              "; call Engine::destroy first, and initialize a new engine after"));
  }
  if (parameter.has_moved_to_shards()) {
    parameter.move_back();
    throw UsageError("set_data gave \"" + parameter.name + "\" a view of a sharded weight, which " +
                     "holds no values at ZeRO stage 3; make a copy inside Engine::with_gathered, " +
                     "or swap weights with tessera::Ema");
  }
  parameter.leave_aliases();
  Unit& unit = *parameter.unit;
  const at::Tensor flat = parameter.flatten(parameter.tensor);
  ++parameter.adoptions;
  if (unit.plan().shards_weights && ranks_.size() > 1) {
    parameter.writes = checksum(flat.to(unit.plan().dtype));
  }
  if (whole.defined()) whole.narrow(0, parameter.range.begin, flat.numel()).copy_(flat);
  if (!unit.plan().shards_weights) unit.weights().write(parameter.range, flat);
  const Range owned = parameter.range & unit.owned();
  if (owned.empty()) return parameter.move_back();
  // Values that are no more precise than the weights leave the masters. See Note [Masters].
  if (flat.scalar_type() == unit.plan().dtype) {
    unit.weights().write(owned, segment(parameter, flat, owned));
  } else {
    unit.write_values(owned, segment(parameter, flat, owned));
  }
  parameter.move_back();
}

std::function<std::vector<uint32_t>()> Shards::start_checksums(
    std::span<const at::Tensor> values) const {
  const PauseInterception pause;
  return [copy = offload::HostCopy(offload::checksum(values, context_.options().threads))] {
    const at::Tensor& sums = copy.get();
    const auto* first = static_cast<const uint32_t*>(sums.const_data_ptr());
    return std::vector(first, first + sums.numel());
  };
}

at::Tensor Shards::collect(const Parameter& parameter, int to, at::Device device,
                           const std::function<at::Tensor(Range)>& read) {
  const Unit& unit = *parameter.unit;
  const auto receives_it = [to](int rank) { return to == kEveryRank || to == rank; };
  const bool mine = receives_it(ranks_.rank());
  if (!plan_.shards_state()) return mine ? read(parameter.range) : at::Tensor();

  const Partition& groups = plan_.shard_groups;
  if (to != kEveryRank && groups.part_of(to) != groups.part()) return {};
  const Range owned = parameter.range & unit.owned();
  const at::Tensor part = owned.empty() ? at::Tensor() : read(owned);
  at::Tensor flat;
  if (mine && part.defined() && owned == parameter.range) {
    flat = part;
  } else if (mine) {
    flat = at::empty({parameter.range.size()}, at::dtype(unit.full_precision()).device(device));
    if (part.defined()) segment(parameter, flat, owned).copy_(part);
  }
  std::vector<at::Tensor> sends(ranks_.size());
  std::vector<at::Tensor> receives(ranks_.size());
  for (const int rank : groups.members()) {
    const Range theirs = parameter.range & unit.owned_by(groups.place_of(rank));
    if (receives_it(rank)) sends[rank] = part;
    if (mine && !theirs.empty()) receives[rank] = segment(parameter, flat, theirs);
  }
  ranks_.send_receive(device, sends, receives);
  return flat;
}

at::Tensor Shards::collect_values(const Parameter& parameter, int to, at::Device device) {
  return collect(parameter, to, device,
                 [&](Range part) { return parameter.unit->read_values(part, device); });
}

void Shards::distribute(const Parameter& parameter, int from, const at::Tensor& flat,
                        const at::TensorOptions& options,
                        const std::function<void(Range, const at::Tensor&)>& write) {
  const Unit& unit = *parameter.unit;
  const Range owned = parameter.range & unit.owned();
  const bool mine = from == ranks_.rank();
  at::Tensor part;
  if (!owned.empty()) {
    part = mine ? segment(parameter, flat, owned) : at::empty({owned.size()}, options);
  }
  std::vector<at::Tensor> sends(ranks_.size());
  std::vector<at::Tensor> receives(ranks_.size());
  const Partition& groups = plan_.shard_groups;
  for (const int rank : mine ? groups.members() : std::span<const int>()) {
    const Range theirs = parameter.range & unit.owned_by(groups.place_of(rank));
    if (!theirs.empty()) sends[rank] = segment(parameter, flat, theirs);
  }
  if (groups.part_of(from) == groups.part()) receives[from] = part;
  ranks_.run(options.device(), [&](Group& group) {
    group.send_receive(sends, receives);
    if (!part.defined()) return;
    const Partition& replicas = communicator_.replicas();
    const int first = groups.members_of(groups.part_of(from))[groups.place()];
    group.part(replicas).broadcast(part, replicas.place_of(first));
  });
  if (part.defined()) write(owned, part);
}

void Shards::distribute_values(const Parameter& parameter, int from, const at::Tensor& flat,
                               const at::TensorOptions& options) {
  distribute(parameter, from, flat, options, [&](Range part, const at::Tensor& values) {
    parameter.unit->write_values(part, values);
  });
}

void Shards::assign(Parameter& parameter, const at::Tensor& flat) {
  Unit& unit = *parameter.unit;
  parameter.writes = 0;
  if (!has_copies(unit)) return distribute_values(parameter, 0, flat, unit.full_precision());
  const at::Tensor whole =
      flat.defined() ? flat : at::empty({parameter.range.size()}, unit.full_precision());
  ranks_.broadcast(whole, 0);
  unit.weights().write(parameter.range, whole.to(unit.plan().dtype));
  const Range owned = parameter.range & unit.owned();
  if (!owned.empty()) unit.write_values(owned, segment(parameter, whole, owned));
}

void Shards::all_gather_weights(Unit& unit) {
  if (!has_copies(unit)) return;
  communicator_.all_gather(unit, unit.weights()[unit.whole()],
                           unit.weights().pending(unit.owned(), offload::Access::read));
}

}  // namespace tessera::zero
