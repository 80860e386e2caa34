#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "offload/compute.h"

// The passes of compute.h as plain ATen operators, for fp64 and for a device without our kernels.
// They never wait for the device, and hold a few temporaries of one job's size. Arguments are not
// checked.
namespace tessera::offload::aten {

void update(std::span<const TensorUpdate> jobs);
void weighted_sum(std::span<const TensorSum> jobs);

/// `values` is not empty.
at::Tensor sum_squares(std::span<const at::Tensor> values);
at::Tensor checksum(std::span<const at::Tensor> values);

}  // namespace tessera::offload::aten
