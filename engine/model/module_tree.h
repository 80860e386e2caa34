#pragma once

#include <torch/nn/module.h>

#include <span>
#include <string>

#include "tessera/engine.h"

namespace tessera {

/// Calls `visit(module, prefix)` for `module` and all below it, where `prefix` starts the names of
/// that module's own tensors.
void for_each_module(const torch::nn::Module& module, const std::string& prefix,
                     const auto& visit) {
  visit(module, prefix);
  for (const auto& child : module.named_children()) {
    for_each_module(*child.value(), prefix + child.key() + ".", visit);
  }
}

/// All the modules of an engine, as they are now.
struct ModuleTree {
  void for_each(const auto& visit) const {
    for_each_module(*model, "", visit);
    for (const NamedModule& each : others) for_each_module(*each.module, each.name + ".", visit);
  }

  ModulePtr model;
  std::span<const NamedModule> others;
};

}  // namespace tessera
