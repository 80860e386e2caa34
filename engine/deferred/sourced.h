#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace tessera::deferred {

/// A deferred fp32 tensor whose recipe is to call `read`, such as a weight in a file. Each call
/// must return a new contiguous fp32 tensor of `sizes`, on the CPU.
at::Tensor sourced(at::IntArrayRef sizes, std::function<at::Tensor()> read);

}  // namespace tessera::deferred
