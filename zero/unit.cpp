#include "zero/unit.h"

#include <ATen/ops/where.h>

#include <algorithm>
#include <utility>

#include "offload/compact.h"

namespace tessera::zero {

Unit::Unit(offload::OffloadContext& context, const UnitLayout& layout, UnitPlan plan)
    : context_(context),
      name_(layout.name),
      numel_(layout.numel),
      plan_(std::move(plan)),
      weights_(context, MemoryKind::weights, plan_.placement.weights, plan_.dtype, kept(),
               offload::Pinning::for_transfers),
      gradients_(context, plan_.placement.gradients, plan_.gradient_dtype, owned()) {
  if (plan_.secondary_shard.empty()) return;
  secondary_shard_ = {context,     MemoryKind::weights,   {plan_.secondary_device},
                      plan_.dtype, plan_.secondary_shard, offload::Pinning::for_transfers};
}

Range Unit::shard(int rank) const {
  const int64_t size = numel_ / plan_.ranks;
  return {rank * size, (rank + 1) * size};
}

offload::Array Unit::beside_state(MemoryKind kind, at::ScalarType dtype, Range range) {
  return {context_, kind, placement().state, dtype, range};
}

offload::Array& Unit::masters() {
  if (!masters_) {
    masters_ =
        beside_state(MemoryKind::masters, has_compact_masters() ? at::kChar : at::kFloat, owned());
  }
  return masters_;
}

StateArray& Unit::state(int slot) {
  StateArray& state = state_.at(slot);
  if (state) return state;
  constexpr MemoryKind kKind = MemoryKind::optimizer_state;
  const int bits = plan_.format.moment_bits;
  state = {slot, beside_state(kKind, offload::state_dtype(plan_.dtype, bits), owned()),
           bits == 8 ? beside_state(kKind, at::kByte, StateArray::blocks_of(owned()))
                     : offload::Array()};
  return state;
}

std::shared_ptr<offload::Array> Unit::add_state() {
  auto array = std::make_shared<offload::Array>(
      beside_state(MemoryKind::optimizer_state, full_precision(), owned()));
  added_.push_back(array);
  return array;
}

int64_t Unit::added_states() const {
  return std::ranges::count_if(added_, [](const auto& each) { return !each.expired(); });
}

void Unit::count_movable_bytes(std::array<int64_t, kMemoryTiers>& bytes) const {
  const auto on = [&](const offload::Placement& place) -> int64_t& {
    return bytes.at(static_cast<size_t>(place.tier()));
  };
  if (plan_.shards_weights) on(placement().weights) += weights_.bytes();
  if (plan_.shards_state) on(placement().gradients) += gradients_.bytes();
  const auto width = static_cast<int64_t>(c10::elementSize(full_precision()));
  on(placement().state) += masters_.bytes() + added_states() * owned().size() * width;
  for (const StateArray& each : state_) on(placement().state) += each.bytes();
}

void Unit::move_to(const UnitPlacement& placement) {
  if (placement == plan_.placement) return;
  weights_.move_to(placement.weights);
  gradients_.move_to(placement.gradients);
  const auto move = [&](offload::Array& array) {
    if (array) array.move_to(placement.state);
  };
  move(masters_);
  for (StateArray& each : state_) {
    move(each.values);
    move(each.exponents);
  }
  for (const auto& each : added_) {
    if (const auto array = each.lock()) move(*array);
  }
  plan_.placement = placement;
  updated_checksum.reset();
}

void Unit::drop_state() {
  gradients_.drop();
  secondary_shard_ = {};
  masters_ = {};
  state_.fill({});
}

at::Tensor Unit::read_values(Range part, at::Device device) {
  if (!masters_) return read_floats(weights_, part, device);
  const at::Tensor weights = read_copy(weights_, part, device);
  const at::Tensor masters = read_copy(masters_, part, device);
  if (has_compact_masters()) return offload::CompactMasters{weights, masters}.floats();
  return at::where(masters.to(plan_.dtype).eq(weights), masters, weights);
}

void Unit::write_values(Range part, const at::Tensor& values) {
  updated_checksum.reset();
  weights_.write(part, values.to(plan_.dtype));
  if (!needs_masters() || (!masters_ && values.scalar_type() == plan_.dtype)) return;
  masters().write(part, has_compact_masters()
                            ? offload::CompactMasters::of(values, plan_.dtype, 24).corrections
                            : values.to(at::kFloat));
}

}  // namespace tessera::zero
