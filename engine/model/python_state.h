#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace tessera {

/// What a module that comes from Python knows of its own tensors, and `torch::nn::Module` cannot
/// hold.
struct PythonState {
  virtual ~PythonState() = default;

  /// Its parameters that an earlier name has registered, so that `parameters()` lists each once.
  std::vector<std::pair<std::string, at::Tensor>> tied_parameters;
  /// Its buffers that are no part of a `state_dict`.
  std::set<std::string> non_persistent_buffers;
};

}  // namespace tessera
