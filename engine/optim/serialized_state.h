#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/archive.h"
#include "engine/optim/stock.h"

// What an opaque optimizer tells of itself through its own `save`, `load` and `serialize`.
namespace tessera::optim {

/// As a tree of engine/checkpoint/archive.h, in which each tensor is an index into `tensors`.
struct SerializedState {
  SerializedState() = default;
  explicit SerializedState(const Optimizer& optimizer);
  /// Throws `UsageError` if its class does not serialise itself.
  explicit SerializedState(const OptimizerParamState& entry);

  /// That of `torch::optim::serialize`, which has an entry for each parameter.
  bool has_usual_layout() const;
  /// What stands for `tensor` in the tree.
  checkpoints::Json add(const at::Tensor& tensor);
  const at::Tensor& tensor_of(const checkpoints::Json& stand_in) const;
  /// For the contents of an entry. Has `entry` read them.
  void load_into(OptimizerParamState& entry) const;

  checkpoints::Json tree = checkpoints::Json::object();
  std::vector<at::Tensor> tensors;
};

/// As such a tree. Null unless the options serialise themselves, and without tensors.
checkpoints::Json fields_of(const OptimizerOptions& options);

/// The key of a parameter in the usual layout.
std::string key_of(const at::Tensor& parameter);

/// Whether it is LAMB or Muon, whose whole state is one `Moments` for each parameter.
bool keeps_moments(const Optimizer& optimizer);

/// Replaces the optimizer's state by that of `tree`. Its groups keep their `CommonOptions`.
void load_state(Optimizer& optimizer, const checkpoints::Json& tree,
                const checkpoints::GetTensor& get);

}  // namespace tessera::optim
