#include "engine/optim/optimizer_spec.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "engine/optim/registry.h"
#include "engine/optim/scheduling.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

/// The arguments for each optimizer, with the main one's first, under an empty name.
std::vector<NamedOptimizer> arguments_of(const EngineOptions& options) {
  std::vector<NamedOptimizer> all{{.name = "",
                                   .optimizer = options.optimizer,
                                   .scheduler = options.scheduler,
                                   .parameter_groups = options.parameter_groups}};
  std::set<std::string> names{""};
  for (const NamedOptimizer& each : options.optimizers) {
    if (!names.insert(each.name).second) {
      throw UsageError("EngineOptions::optimizers has the name \"" + each.name +
                       "\"; give each a name of its own that is not empty");
    }
    all.push_back(each);
  }
  return all;
}

OptimizerSpec combine(config::OptimizerConfig settings, const NamedOptimizer& arguments) {
  if (!arguments.match.empty() || !arguments.params.empty()) settings.match = arguments.match;
  settings.gradient_clipping = arguments.gradient_clipping.value_or(settings.gradient_clipping);
  if (std::isnan(settings.gradient_clipping)) {
    throw UsageError(title(settings.name) + " has a gradient_clipping of NaN; 0 turns it off");
  }
  settings.maximize |= arguments.maximize || (settings.optimizer && settings.optimizer->maximize);
  OptimizerSpec spec{.settings = std::move(settings),
                     .optimizer = arguments.optimizer,
                     .scheduler = arguments.scheduler,
                     .rules = arguments.parameter_groups};
  spec.optimizer_origin = origin_of(spec.optimizer, spec.settings.optimizer.has_value());
  spec.scheduler_origin = origin_of(spec.scheduler, spec.settings.scheduler.has_value());
  for (const config::GroupRule& rule : spec.settings.groups) spec.rules.push_back(to_group(rule));
  return spec;
}

void check_ownership(const OptimizerSpec& spec, const config::Settings& settings, bool has_groups) {
  const std::string where = spec.name().empty() ? "" : title(spec.name()) + ": ";
  if (const auto reason = refusal(spec.optimizer_origin, spec.scheduler_origin)) {
    throw UsageError(where + *reason);
  }
  if (spec.optimizer_origin == Origin::none && (has_groups || !spec.name().empty())) {
    throw UsageError(where + "there are parameters to train but no optimizer; add an " +
                     "\"optimizer\" section to the config, or pass an optimizer");
  }
  if (spec.optimizer_origin == Origin::object) {
    Scheduling::check_bound(spec.scheduler, *std::get<std::shared_ptr<Optimizer>>(spec.optimizer));
  }
  const bool offloads = settings.zero.offload_optimizer.device != config::OffloadDevice::none;
  const bool users =
      spec.optimizer_origin == Origin::object || spec.optimizer_origin == Origin::factory;
  if (users && offloads && settings.force_cpu_optimizer) {
    throw UsageError(where + "zero_force_ds_cpu_optimizer is true, which rules out an optimizer " +
                     "of your own under offload; remove that key, since tessera can offload any");
  }
}

/// Gives each parameter to at most one optimizer.
class Claims {
 public:
  Claims(const Model& model, const LogSink& log)
      : model_(model), log_(log), owners_(model.parameters().size()) {}

  void claim_listed(OptimizerSpec& spec, const std::vector<at::Tensor>& handles) {
    if (spec.optimizer_origin == Origin::object) {
      if (!handles.empty() || !spec.settings.match.empty()) {
        log_(LogLevel::notice, title(spec.name()) + " is an object, which brings its own " +
                                   "parameters; the list given for it has no effect");
      }
      for (const auto& group :
           std::get<std::shared_ptr<Optimizer>>(spec.optimizer)->param_groups()) {
        for (const at::Tensor& tensor : group.params()) claim_handle(spec, tensor);
      }
      return;
    }
    if (spec.name().empty()) return;
    if (handles.empty() && spec.settings.match.empty()) {
      throw UsageError(title(spec.name()) + " has no parameters; give it `params` or `match`");
    }
    for (const at::Tensor& tensor : handles) claim_handle(spec, tensor);
    const auto warn = [&](const std::string& miss) {
      log_(LogLevel::warning, title(spec.name()) + ": " + miss);
    };
    for (const size_t index : model_.select(spec.settings.match, warn)) claim(spec, index);
  }

  /// The main optimizer takes what is left, unless it is an object.
  void claim_rest(OptimizerSpec& main) {
    if (main.optimizer_origin == Origin::object || main.optimizer_origin == Origin::none) return;
    for (size_t index = 0; index < owners_.size(); ++index) {
      if (owners_[index] == nullptr) claim(main, index);
    }
  }

 private:
  void claim_handle(OptimizerSpec& spec, const at::Tensor& tensor) {
    if (model_.is_buffer(tensor) && !tensor.requires_grad()) return;
    claim(spec, index_of(model_, tensor, title(spec.name())));
  }

  /// A model's parameters() lists a tied one twice, so that is no mistake.
  void claim(OptimizerSpec& spec, size_t index) {
    if (owners_[index] == &spec) return;
    if (owners_[index] != nullptr) {
      throw UsageError("\"" + model_.parameters()[index].name() + "\" belongs to both " +
                       title(owners_[index]->name()) + " and " + title(spec.name()) +
                       "; give it to one");
    }
    owners_[index] = &spec;
    spec.members.push_back(index);
  }

  const Model& model_;
  const LogSink& log_;
  std::vector<const OptimizerSpec*> owners_;
};

}  // namespace

config::ResolveOptions resolve_options(const EngineOptions& options, int world_size,
                                       int ranks_per_machine) {
  config::ResolveOptions resolve{.world_size = world_size,
                                 .ranks_per_machine = ranks_per_machine,
                                 .registered_optimizers = registered_optimizers(),
                                 .registered_schedulers = registered_schedulers()};
  for (const NamedOptimizer& each : arguments_of(options)) {
    if (origin_of(each.optimizer, false) != Origin::none) {
      resolve.optimizers_from_code.push_back(each.name);
    }
    if (origin_of(each.scheduler, false) != Origin::none) {
      resolve.schedulers_from_code.push_back(each.name);
    }
  }
  return resolve;
}

std::vector<OptimizerSpec> specify_optimizers(const config::Settings& settings,
                                              const EngineOptions& options, const Model& model,
                                              const LogSink& log) {
  std::vector<NamedOptimizer> arguments = arguments_of(options);
  for (const config::OptimizerConfig& each : settings.optimizers) {
    if (std::ranges::count(arguments, each.name, &NamedOptimizer::name) == 0) {
      arguments.push_back({.name = each.name});
    }
  }
  std::vector<OptimizerSpec> specs;
  for (const NamedOptimizer& each : arguments) {
    const auto configured =
        std::ranges::find(settings.optimizers, each.name, &config::OptimizerConfig::name);
    config::OptimizerConfig base;
    base.name = each.name;
    base.gradient_clipping = settings.optimizers.front().gradient_clipping;
    specs.push_back(combine(configured != settings.optimizers.end() ? *configured : base, each));
    check_ownership(specs.back(), settings, !each.parameter_groups.empty());
  }
  Claims claims(model, log);
  for (size_t i = 0; i < specs.size(); ++i) claims.claim_listed(specs[i], arguments[i].params);
  claims.claim_rest(specs.front());
  if (specs.front().optimizer_origin == Origin::none) specs.erase(specs.begin());
  for (OptimizerSpec& spec : specs) {
    spec.following = follow(spec.rules, spec.members, model, spec.name(), log);
  }
  return specs;
}

}  // namespace tessera::optim
