#pragma once

#include <ATen/core/Tensor.h>

// What the engine needs of a model from `build_deferred`.
namespace tessera::deferred {

/// Whether `parameter` has a recipe in place of memory. Small parameters never do. The recipe goes
/// with the storage, so `set_data` ends this state and frees it.
bool is_deferred(const at::Tensor& parameter);

/// The values of a deferred `parameter`, as a fresh CPU tensor. The parameter stays deferred, and
/// no generator advances.
at::Tensor replay(const at::Tensor& parameter);

}  // namespace tessera::deferred
