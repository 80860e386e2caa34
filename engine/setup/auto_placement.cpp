#include "engine/setup/auto_placement.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <string>
#include <utility>

#include "offload/device_memory.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using offload::size_text;
using zero::UnitBytes;
using Tiers = std::vector<zero::ByPart<MemoryTier>>;

constexpr int kRevisions = 3;
/// At first, the model stays where it computes only if it takes this share of the room at most.
constexpr int64_t kFirstRoomParts = 4;
/// This share of the host's room is left to buffers and to the program, if anything else has room.
constexpr int64_t kHostSpareParts = 8;
/// An opaque optimizer gets a copy of each master and gradient, and is taken to keep two moments.
constexpr int64_t kOpaqueCopies = 4;

/// `buffers` are those of its optimizer, and `added` arrays are in full precision.
UnitBytes unit_bytes(const zero::UnitPlan& unit, int64_t numel, bool trains, double buffers,
                     int64_t added = 0) {
  const int64_t owned = unit.shards_state ? numel / unit.ranks : numel;
  const auto bytes = [&](at::ScalarType dtype) {
    return owned * static_cast<int64_t>(c10::elementSize(dtype));
  };
  const at::ScalarType full = offload::full_precision(unit.dtype);
  double state_bytes = buffers * (full == at::kDouble ? 8 : unit.format.moment_bytes());
  if (trains && unit.dtype != full) state_bytes += unit.format.master_bytes();
  return {.weights = unit.shards_weights ? bytes(unit.dtype) : 0,
          // At stage 0 they are all-gathered in place.
          .gradients = trains && unit.shards_state ? bytes(unit.gradient_dtype) : 0,
          .state =
              static_cast<int64_t>(state_bytes * static_cast<double>(owned)) + added * bytes(full)};
}

zero::UnitPlacement placement_of(zero::ByPart<MemoryTier> tiers, const zero::UnitPlan& unit,
                                 bool has_state, const zero::Plan& plan) {
  // No room has been kept for what it may get later.
  if (!has_state) tiers.gradients = tiers.state = MemoryTier::host;
  const auto on = [&](MemoryTier tier) {
    if (tier == MemoryTier::nvme) return offload::Placement{.file = plan.spill_file};
    return offload::Placement{tier == MemoryTier::device ? plan.device : at::kCPU};
  };
  return {.weights = on(unit.shards_weights ? tiers.weights : MemoryTier::device),
          .gradients = on(unit.shards_state ? tiers.gradients : MemoryTier::device),
          .state = on(tiers.state)};
}

int64_t total_on(MemoryTier tier, std::span<const UnitBytes> units, const Tiers& tiers) {
  return zero::sum_of(zero::bytes_on(tier, units, tiers));
}

int64_t without_spare(int64_t host) { return host - host / kHostSpareParts; }

/// Throws if the host has too little room.
Tiers choose(std::span<const UnitBytes> units, const zero::Room& room, bool accumulates) {
  const Tiers tiers = zero::choose_tiers(
      units, {room.device, without_spare(room.host), room.has_nvme}, accumulates);
  const int64_t needed = total_on(MemoryTier::host, units, tiers);
  const int64_t host = std::max<int64_t>(room.host, 0);
  if (needed <= host) return tiers;
  throw UsageError(c10::str(
      "automatic placement has to put ", size_text(needed), " of each rank's model into host ",
      "memory, where there is room for ", size_text(host),
      "; set zero_optimization.offload_optimizer.nvme_path to a folder on a fast disk, or use a ",
      "higher ZeRO stage, more ranks or a smaller micro-batch"));
}

/// The least of `room.device` that has to be used for the rest to fit on the host.
int64_t least_on_device(std::span<const UnitBytes> units, const zero::Room& room) {
  int64_t taken = 0;
  while (!room.has_nvme && taken < room.device) {
    const Tiers tiers = zero::choose_tiers(units, {taken}, /*accumulates=*/false);
    const int64_t excess = total_on(MemoryTier::host, units, tiers) - without_spare(room.host);
    if (excess <= 0) break;
    taken = std::min(room.device, taken + std::max(excess, room.device / 100));
  }
  return taken;
}

int64_t own_host_room(const zero::Ranks& ranks) {
  // The system may report no limit, as the largest number.
  return std::min(offload::available_host_bytes(), INT64_MAX / 4) / ranks.local_size();
}

int64_t share_of(double share, int64_t bytes) {
  return static_cast<int64_t>(share * static_cast<double>(bytes));
}

void report(std::span<const UnitBytes> units, const Tiers& tiers, const LogSink& log) {
  for (const auto& [part, what] : {std::pair(&UnitBytes::weights, "sharded weights"),
                                   std::pair(&UnitBytes::gradients, "gradients"),
                                   std::pair(&UnitBytes::state, "masters and optimizer state")}) {
    std::vector<std::string> places;
    for (const auto& [tier, where] :
         {std::pair(MemoryTier::device, " on the device"),
          std::pair(MemoryTier::host, " on the host"), std::pair(MemoryTier::nvme, " on NVMe")}) {
      const int64_t bytes = zero::bytes_on(tier, units, tiers).*part;
      if (bytes > 0) places.push_back(size_text(bytes) + where);
    }
    if (places.empty()) continue;
    log(LogLevel::info, c10::str("placement of each rank's ", what, ": ", c10::Join(", ", places)));
  }
}

}  // namespace

void place_at_first(ShardingPlan& sharding, const config::ModelSize& size, int64_t host_bytes_freed,
                    double spare_share, zero::Ranks& ranks, const LogSink& log) {
  zero::Plan& plan = sharding.plan;
  const auto trains = [&](const zero::PlannedUnit& unit) {
    return !sharding.parameters[unit.layout.items.front()].frozen;
  };
  // An optimizer from code has not told its state yet, and counts as Adam.
  const int64_t known = size.state_elements + size.opaque_elements;
  const double buffers =
      known > 0 ? static_cast<double>(known) / static_cast<double>(size.trained) : 2;
  std::vector<UnitBytes> units;
  int64_t movable = 0;
  int64_t unsharded = 0;
  for (const zero::PlannedUnit& each : sharding.units) {
    const auto& [layout, unit] = each;
    units.push_back(unit_bytes(unit, layout.numel, trains(each), trains(each) ? buffers : 0));
    movable += sum_of(units.back());
    size_t width = unit.shards_weights ? 0 : c10::elementSize(unit.dtype);
    if (trains(each) && !unit.shards_state) width += c10::elementSize(unit.gradient_dtype);
    unsharded += static_cast<int64_t>(layout.numel * width +
                                      unit.secondary_shard.size() * c10::elementSize(unit.dtype));
  }

  const bool on_cpu = plan.device.is_cpu();
  zero::Room own{.host = own_host_room(ranks) + host_bytes_freed - (on_cpu ? unsharded : 0)};
  if (!on_cpu) {
    offload::empty_cache(plan.device);
    const auto memory = offload::DeviceMemory::of(plan.device);
    own.device = memory.free - unsharded - share_of(spare_share, memory.total);
  }
  const std::vector<zero::Room> all = ranks.order().all_gather("the room for the model", own);
  zero::Room room{std::ranges::min(zero::of_each(all, &zero::Room::device)),
                  std::ranges::min(zero::of_each(all, &zero::Room::host)),
                  plan.spill_file != nullptr};
  const int64_t ample = (on_cpu ? room.host : room.device) / kFirstRoomParts;
  const bool stays = movable <= ample;
  // That is where an opaque optimizer steps. Any may be one, and run whole on rank 0.
  if (movable + kOpaqueCopies * sharding.offload.widest_element_bytes * size.trained <= ample)
    plan.offloaded_state.reset();
  if (!stays) {
    room.device = least_on_device(units, room);
    if (on_cpu && room.has_nvme) room.host = 0;
    log(LogLevel::info, "placement: the model stays offloaded until its first update");
  }
  const Tiers tiers = choose(units, room, /*accumulates=*/false);
  for (size_t i = 0; i < tiers.size(); ++i) {
    zero::PlannedUnit& unit = sharding.units[i];
    unit.plan.placement = placement_of(tiers[i], unit.plan, trains(unit), plan);
    unit.plan.secondary_device = plan.device;
  }
}

AutoPlacement::AutoPlacement(zero::ShardedModel& sharded, optim::Optimizers& optimizers,
                             double spare_share, LogSink log)
    : sharded_(sharded),
      optimizers_(optimizers),
      spare_share_(spare_share),
      log_(std::move(log)),
      revisions_left_(kRevisions) {
  offload::empty_cache(sharded.plan().device);  // The model's first copy may be there.
}

void AutoPlacement::measure() {
  if (revisions_left_ == 0) return;
  ++backwards_;
  measured_.host_free = std::min(measured_.host_free, own_host_room(sharded_.ranks()));
  if (sharded_.plan().device.is_cpu()) return;
  const auto memory = offload::DeviceMemory::of(sharded_.plan().device);
  measured_.device_free = std::min(measured_.device_free, memory.free);
  measured_.device_total = memory.total;
}

bool AutoPlacement::trains(const zero::Parameter& parameter) const {
  const ModelTensor& own = optimizers_.model().parameters()[parameter.index];
  return optimizers_.group_of(parameter.index) &&
         (own.tensor.requires_grad() || own.unfreeze_at || parameter.updated);
}

bool AutoPlacement::has_grown() {
  int64_t elements = 0;
  for (const zero::Parameter& each : sharded_.parameters()) {
    elements += each.range.size() * (each.unit->states_ever_added() + (trains(each) ? 1 : 0));
  }
  return elements > std::exchange(largest_state_, std::max(largest_state_, elements));
}

UnitBytes AutoPlacement::bytes_of(zero::Unit& unit) const {
  bool any_trains = false;
  std::bitset<kernels::kStateSlots> slots;
  for (const zero::Parameter* parameter : unit.parameters) {
    if (!trains(*parameter)) continue;
    any_trains = true;
    const optim::GroupIndex place = *optimizers_.group_of(parameter->index);
    optim::EngineOptimizer& optimizer = optimizers_.all()[place.optimizer];
    for (int slot = 0; optimizer.opaque() == nullptr && slot < kernels::kStateSlots; ++slot) {
      if (kernels::state_spec(optimizer.rule(place.group)).uses(slot)) slots.set(slot);
    }
  }
  return unit_bytes(unit.plan(), unit.whole().size(), any_trains,
                    static_cast<double>(slots.count()), unit.added_states());
}

void AutoPlacement::add_opaque_optimizers(Offer& offer) const {
  for (optim::EngineOptimizer& optimizer : optimizers_.all()) {
    if (optimizer.opaque() == nullptr) continue;
    if (!optimizer.object()->state().empty()) {
      offer.has_opaque_state = true;
      continue;
    }
    for (const auto& [index, rank] : optimizer.opaque()->ranks()) {
      const zero::Parameter& parameter = sharded_.parameters()[index];
      if (rank != sharded_.ranks().rank() || !trains(parameter)) continue;
      offer.has_opaque_state |= parameter.updated;
      offer.opaque_bytes += (kOpaqueCopies + optimizer.history_copies()) *
                            sharded_.context().options().widest_element_bytes *
                            parameter.range.size();
    }
  }
}

AutoPlacement::Offer AutoPlacement::take_offer() {
  const bool after_one_backward = backwards_ == 1;
  measure();
  const Measured measured = std::exchange(measured_, {});
  const zero::Plan& plan = sharded_.plan();
  // What could move is room too.
  std::array<int64_t, kMemoryTiers> movable{};
  for (const zero::Unit& unit : sharded_.units()) unit.count_movable_bytes(movable);
  Offer offer{.host = measured.host_free + movable[static_cast<size_t>(MemoryTier::host)]};
  add_opaque_optimizers(offer);
  if (plan.device.is_cpu()) {
    offer.is_tight = plan.spill_file && measured.host_free < offer.host / kHostSpareParts / 2;
    return offer;
  }
  offer.spare = share_of(spare_share_, measured.device_total);
  offer.device =
      measured.device_free + movable[static_cast<size_t>(MemoryTier::device)] - offer.spare;
  offer.is_tight = measured.device_free < offer.spare / 2;
  int64_t widest = 0;
  for (const zero::Unit& unit : sharded_.units()) {
    widest = std::max(widest, unit.bytes() / unit.whole().size());
  }
  // Those that backward makes after a thaw count too, since no forward has run beside them.
  if (!offload_bytes_) {
    offload_bytes_ = sharded_.shards().communicator().unmade_outgoing_bytes(widest);
  }
  offer.offload_bytes = *offload_bytes_;
  if (!after_one_backward) return offer;
  // The only forward has had neither these, which backward made, nor a schedule to prefetch by.
  const MemoryReport held = sharded_.context().tracker().report();
  for (const MemoryKind kind : {MemoryKind::gradients, MemoryKind::buffers}) {
    offer.device -= held.of(kind, MemoryTier::device).bytes;
  }
  offer.device -= widest * plan.large_prefetch_numel;
  return offer;
}

// They step on the device only if all else fits there too. Their state cannot move once it exists.
zero::Room AutoPlacement::room_beside_opaque_optimizers(const std::vector<Offer>& all,
                                                        int64_t movable) {
  const zero::Plan& plan = sharded_.plan();
  const int64_t opaque = std::ranges::max(zero::of_each(all, &Offer::opaque_bytes));
  device_room_ = std::min(device_room_, std::ranges::min(zero::of_each(all, &Offer::device)));
  zero::Room room{device_room_, std::ranges::min(zero::of_each(all, &Offer::host)),
                  plan.spill_file != nullptr};
  if (std::ranges::none_of(all, &Offer::has_opaque_state) && movable + opaque <= room.device) {
    sharded_.shards().step_whole_tensors_on_the_device();
  }
  (optim::opaque_device(plan).is_cpu() ? room.host : room.device) -= opaque;
  if (movable > room.device)
    room.device -= std::ranges::max(zero::of_each(all, &Offer::offload_bytes));
  return room;
}

void AutoPlacement::revise(std::span<const int32_t> order, bool accumulates) {
  const bool afresh = has_grown();
  if (afresh) revisions_left_ = kRevisions;
  if (revisions_left_ == 0) return;
  const std::vector<Offer> all =
      sharded_.order().all_gather("the room for the model", take_offer());
  --revisions_left_;
  if (!afresh && std::ranges::none_of(all, &Offer::is_tight)) return;

  std::vector<zero::Unit*> units;
  for (const int32_t index : order) units.push_back(&sharded_.units().at(index));
  // The update of persistent weights is never overlapped.
  std::ranges::stable_partition(units, [](auto* unit) { return !unit->plan().shards_weights; });
  std::vector<UnitBytes> own;
  own.reserve(units.size());
  for (zero::Unit* unit : units) own.push_back(bytes_of(*unit));
  // One rank may have let go of an EMA that the others still have.
  const std::vector<UnitBytes> bytes = sharded_.order().all_gather("the size of the state", own)[0];
  int64_t movable = 0;
  for (const UnitBytes& each : bytes) movable += sum_of(each);
  const zero::Room room = room_beside_opaque_optimizers(all, movable);
  const Tiers tiers = choose(bytes, room, accumulates);

  const zero::Plan& plan = sharded_.plan();
  std::vector<zero::UnitPlacement> placements;
  for (size_t i = 0; i < units.size(); ++i) {
    const bool has_state =
        bytes[i].state > 0 ||
        std::ranges::any_of(units[i]->parameters, [this](auto* each) { return trains(*each); });
    placements.push_back(placement_of(tiers[i], units[i]->plan(), has_state, plan));
  }
  sharded_.order().run_agreed("the placement", [&] { move(units, placements); });
  if (!plan.device.is_cpu()) {
    const bool steps_on_host = optimizers_.has_opaque() && optim::opaque_device(plan).is_cpu();
    log_(LogLevel::info,
         c10::str(
             "placement: the device has room for ", size_text(std::max<int64_t>(room.device, 0)),
             " beside activations and unsharded weights, with ", size_text(all[0].spare),
             " to spare", steps_on_host ? "; optimizers that are not fused step on the host" : ""));
  }
  report(bytes, tiers, log_);
}

// Each round makes room for the next.
void AutoPlacement::move(std::span<zero::Unit* const> units,
                         std::span<const zero::UnitPlacement> placements) {
  const auto move_those = [&](const auto& chosen) {
    for (size_t i = 0; i < units.size(); ++i) {
      zero::UnitPlacement next = units[i]->placement();
      for (const auto part : {&zero::UnitPlacement::weights, &zero::UnitPlacement::gradients,
                              &zero::UnitPlacement::state}) {
        if (chosen((next.*part).tier(), (placements[i].*part).tier()))
          next.*part = placements[i].*part;
      }
      units[i]->move_to(next);
    }
  };
  move_those([](MemoryTier /*from*/, MemoryTier to) { return to == MemoryTier::nvme; });
  move_those([](MemoryTier from, MemoryTier /*to*/) { return from == MemoryTier::device; });
  // Or what comes would be cut from the blocks that the activations need whole.
  sharded_.gatherer().trim();
  offload::empty_cache(sharded_.plan().device);
  move_those([](MemoryTier /*from*/, MemoryTier to) { return to == MemoryTier::device; });
  move_those([](MemoryTier /*from*/, MemoryTier /*to*/) { return true; });
}

}  // namespace tessera
