#include "zero/unit.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <utility>

namespace tessera::zero {

Unit::Unit(offload::OffloadContext& context, const UnitLayout& layout, UnitPlan plan)
    : context_(context),
      name_(layout.name),
      numel_(layout.numel),
      plan_(std::move(plan)),
      weights_(context, MemoryKind::weights, plan_.placement.weights, plan_.dtype, kept(),
               offload::Pinning::for_transfers),
      gradients_(context, plan_.placement.gradients, plan_.gradient_dtype, owned()) {}

Range Unit::shard(int rank) const {
  const int64_t size = numel_ / plan_.ranks;
  return {rank * size, (rank + 1) * size};
}

offload::Array& Unit::masters() { return made(masters_, MemoryKind::masters); }

offload::Array& Unit::state(int slot) { return made(state_.at(slot), MemoryKind::optimizer_state); }

offload::Array& Unit::made(offload::Array& array, MemoryKind kind) {
  if (!array) array = offload::Array(context_, kind, placement().state, full_precision(), owned());
  return array;
}

std::shared_ptr<offload::Array> Unit::add_state() {
  auto array = std::make_shared<offload::Array>();
  made(*array, MemoryKind::optimizer_state);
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
  for (const offload::Array& each : state_) on(placement().state) += each.bytes();
}

void Unit::move_to(const UnitPlacement& placement) {
  if (placement == plan_.placement) return;
  weights_.move_to(placement.weights);
  gradients_.move_to(placement.gradients);
  const auto move = [&](offload::Array& array) {
    if (array) array.move_to(placement.state);
  };
  move(masters_);
  std::ranges::for_each(state_, move);
  for (const auto& each : added_) {
    if (const auto array = each.lock()) move(*array);
  }
  plan_.placement = placement;
  updated_checksum.reset();
}

void Unit::drop_state() {
  gradients_.drop();
  masters_ = {};
  state_.fill({});
}

at::Tensor Unit::read_values(Range part, at::Device device) {
  at::Tensor weights = read_floats(weights_, part, device);
  if (!masters_) return weights;
  const at::Tensor masters = read_floats(masters_, part, device);
  return at::where(masters.to(plan_.dtype).eq(weights), masters, weights);
}

void Unit::write_values(Range part, const at::Tensor& values) {
  updated_checksum.reset();
  weights_.write(part, values.to(plan_.dtype));
  if (needs_masters() && (masters_ || values.scalar_type() != plan_.dtype)) {
    masters().write(part, values.to(at::kFloat));
  }
}

at::Tensor read_floats(offload::Array& array, Range part, at::Device device) {
  const at::Tensor values = at::empty({part.size()}, at::dtype(array.dtype()).device(device));
  array.read(part, values);
  return values.to(offload::full_precision(array.dtype()));
}

}  // namespace tessera::zero
