#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace tessera::deferred {

/// A deferred tensor whose recipe is to call `read`, such as a weight in a file. Each call must
/// return a new CPU tensor like `layout`, which is dense and may be on the meta device.
at::Tensor sourced(const at::Tensor& layout, std::function<at::Tensor()> read);

}  // namespace tessera::deferred
