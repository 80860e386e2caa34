#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace tessera {

/// What a function's result depends on besides its arguments and its weights: the default
/// generators and autocast, on the CPU, the accelerator in use and the devices of `inputs`.
class AmbientState {
 public:
  explicit AmbientState(const std::vector<at::Tensor>& inputs);

  /// Runs `fn` in the captured state, then returns to the present one.
  void run(const std::function<void()>& fn) const;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::vector<std::pair<c10::DeviceType, std::optional<c10::ScalarType>>> autocast_;
  bool autocast_cache_;
};

}  // namespace tessera
