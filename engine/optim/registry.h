#pragma once

#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "engine/optim/stock.h"
#include "tessera/optimizers.h"

// The optimizers and schedulers that a config can name: tessera's own, and registered ones.
//
// A new element-wise optimizer is a `kernels::Rule`, whose `StateSpec` declares its state. One that
// needs whole tensors is a class derived from torch::optim::Optimizer and `PerTensorOptimizer`, and
// is built here. It keeps its state in `state()`, and checkpoints call its `save` and `load`.
namespace tessera::optim {

std::vector<std::string> registered_optimizers();
std::vector<std::string> registered_schedulers();

std::shared_ptr<Optimizer> make_configured(const config::OptimizerSettings& settings,
                                           const std::vector<OptimizerParamGroup>& groups);

/// `settings` must name a registered scheduler.
SchedulerSource make_registered(const config::SchedulerSettings& settings, Optimizer& optimizer);

}  // namespace tessera::optim
