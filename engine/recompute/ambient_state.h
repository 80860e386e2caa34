#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace tessera {

/// What a function's result depends on besides its arguments and its weights: the default
/// generators, autocast and the current streams, on the CPU, the accelerator in use and the devices
/// of `inputs`.
class AmbientState {
 public:
  explicit AmbientState(const std::vector<at::Tensor>& inputs);

  /// Runs `fn` in the captured state, then returns to the present one.
  void run(const std::function<void()>& fn);
  /// Orders what this thread issues next after the last `run`, on whatever streams are current.
  void join();

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::vector<std::pair<c10::DeviceType, std::optional<c10::ScalarType>>> autocast_;
  bool autocast_cache_;
  std::vector<c10::Stream> streams_;
  std::vector<c10::Event> ends_;  ///< By stream. Recorded only if another one needs it.
};

}  // namespace tessera
