#include "zero/state_array.h"

#include <ATen/ops/empty.h>

#include "offload/compact.h"
#include "offload/compute.h"

namespace tessera::zero {

Range StateArray::blocks_of(Range part) {
  return {part.begin / kernels::kBlockNumel, kernels::blocks_of(part.end)};
}

at::Tensor StateArray::read(Range part, at::Device device) {
  if (!exponents) return read_floats(values, part, device);
  return offload::CompactMoments{read_copy(values, part, device),
                                 read_copy(exponents, blocks_of(part), device)}
      .floats(slot);
}

void StateArray::write(Range part, const at::Tensor& floats) {
  if (!exponents) return values.write(part, floats.to(values.dtype()));
  const auto compact = offload::CompactMoments::of(floats, slot, 8);
  values.write(part, compact.values);
  exponents.write(blocks_of(part), compact.exponents);
}

at::Tensor read_copy(offload::Array& array, Range part, at::Device device) {
  at::Tensor values = at::empty({part.size()}, at::dtype(array.dtype()).device(device));
  array.read(part, values);
  return values;
}

at::Tensor read_floats(offload::Array& array, Range part, at::Device device) {
  return read_copy(array, part, device).to(offload::full_precision(array.dtype()));
}

}  // namespace tessera::zero
