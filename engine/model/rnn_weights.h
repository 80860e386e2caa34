#pragma once

#include <optional>
#include <vector>

#include "engine/model/model.h"
#include "engine/model/module_tree.h"
#include "engine/model/tensor_registry.h"
#include "zero/layout.h"

namespace tessera {

/// The weights of stock RNN modules, where cuDNN wants them. See Note [Flat groups].
///
/// While it lives, `flatten_parameters` leaves them alone: they are flat, and at stage 3 they have
/// no memory that it could look at.
class RnnWeights {
 public:
  /// Asks the device for the layouts, which for a moment takes twice the largest RNN's memory.
  RnnWeights(const ModuleTree& modules, const Model& model, const at::TensorOptions& options);

  /// By parameter. Nothing for one that may lie anywhere.
  const std::vector<std::optional<zero::FlatPlace>>& places() const { return places_; }

  struct Flat {};

 private:
  std::vector<std::optional<zero::FlatPlace>> places_;
  TensorRegistry<Flat> flat_;
};

}  // namespace tessera
