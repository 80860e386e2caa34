#include "zero/unit.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include <utility>

namespace tessera::zero {

Unit::Unit(offload::OffloadContext& context, const UnitLayout& layout, UnitPlan plan)
    : context_(context),
      name_(layout.name),
      numel_(layout.numel),
      plan_(std::move(plan)),
      weights_(context, MemoryKind::weights, plan_.weights, plan_.dtype, kept()) {}

Range Unit::shard(int rank) const {
  const int64_t size = numel_ / plan_.ranks;
  return {rank * size, (rank + 1) * size};
}

offload::Array& Unit::gradients() {
  return made(gradients_, MemoryKind::gradients, plan_.gradients, plan_.gradient_dtype);
}

offload::Array& Unit::masters() {
  return made(masters_, MemoryKind::masters, plan_.state, at::kFloat);
}

offload::Array& Unit::state(int slot) {
  return made(state_.at(slot), MemoryKind::optimizer_state, plan_.state, at::kFloat);
}

offload::Array& Unit::made(offload::Array& array, MemoryKind kind,
                           const offload::Placement& placement, at::ScalarType dtype) {
  if (!array) array = offload::Array(context_, kind, placement, dtype, owned());
  return array;
}

void Unit::drop_state() {
  gradients_ = masters_ = {};
  state_.fill({});
}

at::Tensor Unit::read_values(Range part, at::Device device) {
  at::Tensor weights = read_floats(weights_, part, device);
  if (!masters_) return weights;
  const at::Tensor masters = read_floats(masters_, part, device);
  return at::where(masters.to(plan_.dtype).eq(weights), masters, weights);
}

void Unit::write_values(Range part, const at::Tensor& values) {
  weights_.write(part, values.to(plan_.dtype));
  if (needs_masters() && (masters_ || values.scalar_type() != plan_.dtype)) {
    masters().write(part, values.to(at::kFloat));
  }
}

at::Tensor read_floats(offload::Array& array, Range part, at::Device device) {
  const at::Tensor values = at::empty({part.size()}, at::dtype(array.dtype()).device(device));
  array.read(part, values);
  return values.to(at::kFloat);
}

}  // namespace tessera::zero
