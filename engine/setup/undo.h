#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/optim/optimizer_spec.h"

namespace tessera {

/// What a refused `initialize` must put back, so that a corrected one starts from the same.
class Undo {
 public:
  void remember(const Model& model, std::span<const optim::OptimizerSpec> specs) {
    for (const ModelTensor& each : model.parameters()) {
      flags_.emplace_back(each.tensor, each.tensor.requires_grad());
    }
    for (const optim::OptimizerSpec& spec : specs) {
      if (spec.optimizer_origin != optim::Origin::object) continue;
      const auto& object = std::get<std::shared_ptr<optim::Optimizer>>(spec.optimizer);
      groups_.emplace_back(object, object->param_groups());
    }
  }

  void restore() {
    for (const auto& [tensor, trains] : flags_) tensor.set_requires_grad(trains);
    for (auto& [object, groups] : groups_) object->param_groups() = std::move(groups);
  }

 private:
  std::vector<std::pair<at::Tensor, bool>> flags_;
  std::vector<std::pair<std::shared_ptr<optim::Optimizer>, std::vector<optim::OptimizerParamGroup>>>
      groups_;
};

}  // namespace tessera
