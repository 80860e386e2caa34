#pragma once

#include <string>
#include <vector>

#include "engine/config/resolve.h"
#include "engine/model/model.h"
#include "engine/optim/groups.h"
#include "engine/optim/ownership.h"

namespace tessera::optim {

/// All that the config and the arguments say of one optimizer.
struct OptimizerSpec {
  const std::string& name() const { return settings.name; }

  config::OptimizerConfig settings;
  OptimizerSource optimizer = {};
  SchedulerSource scheduler = {};
  Origin optimizer_origin = Origin::none;
  Origin scheduler_origin = Origin::none;
  std::vector<ParameterGroup> rules = {};  ///< Those from code, then the config's.
  std::vector<size_t> members = {};
  RuleByParameter following = {};
};

/// Tells the config's reader which names exist, and which sections give way to arguments.
config::ResolveOptions resolve_options(const EngineOptions& options, int world_size,
                                       int ranks_per_machine);

/// The main optimizer first, if there is one. Makes every refusal that it can before anything is
/// built, and changes nothing.
std::vector<OptimizerSpec> specify_optimizers(const config::Settings& settings,
                                              const EngineOptions& options, const Model& model,
                                              const LogSink& log);

}  // namespace tessera::optim
