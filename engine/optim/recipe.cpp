#include "engine/optim/recipe.h"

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

Recipe combine(config::TrainerSettings settings, const NamedOptimizer& arguments) {
  if (!arguments.match.empty() || !arguments.params.empty()) settings.match = arguments.match;
  settings.gradient_clipping = arguments.gradient_clipping.value_or(settings.gradient_clipping);
  if (std::isnan(settings.gradient_clipping)) {
    throw UsageError(title(settings.name) + " has a gradient_clipping of NaN; 0 turns it off");
  }
  settings.maximize |= arguments.maximize || (settings.optimizer && settings.optimizer->maximize);
  Recipe recipe{.settings = std::move(settings),
                .optimizer = arguments.optimizer,
                .scheduler = arguments.scheduler,
                .rules = arguments.parameter_groups};
  recipe.optimizer_origin = origin_of(recipe.optimizer, recipe.settings.optimizer.has_value());
  recipe.scheduler_origin = origin_of(recipe.scheduler, recipe.settings.scheduler.has_value());
  for (const config::GroupRule& rule : recipe.settings.groups)
    recipe.rules.push_back(to_group(rule));
  return recipe;
}

void check_ownership(const Recipe& recipe, const config::Settings& settings, bool has_groups) {
  const std::string where = recipe.name().empty() ? "" : title(recipe.name()) + ": ";
  if (const auto reason = refusal(recipe.optimizer_origin, recipe.scheduler_origin)) {
    throw UsageError(where + *reason);
  }
  if (recipe.optimizer_origin == Origin::none && (has_groups || !recipe.name().empty())) {
    throw UsageError(where + "there are parameters to train but no optimizer; add an " +
                     "\"optimizer\" section to the config, or pass an optimizer");
  }
  if (recipe.optimizer_origin == Origin::object) {
    Scheduling::check_bound(recipe.scheduler,
                            *std::get<std::shared_ptr<Optimizer>>(recipe.optimizer));
  }
  const bool offloads = settings.zero.offload_optimizer.device != config::OffloadDevice::none;
  const bool users =
      recipe.optimizer_origin == Origin::object || recipe.optimizer_origin == Origin::factory;
  if (users && offloads && settings.force_cpu_optimizer) {
    throw UsageError(where + "zero_force_ds_cpu_optimizer is true, which rules out an optimizer " +
                     "of your own under offload; remove that key, since tessera can offload any");
  }
}

/// Gives each parameter to at most one optimizer.
class Claims {
 public:
  Claims(const Inventory& inventory, const LogSink& log)
      : inventory_(inventory), log_(log), owners_(inventory.parameters().size()) {}

  void claim_listed(Recipe& recipe, const std::vector<at::Tensor>& handles) {
    if (recipe.optimizer_origin == Origin::object) {
      if (!handles.empty() || !recipe.settings.match.empty()) {
        log_(LogLevel::notice, title(recipe.name()) + " is an object, which brings its own " +
                                   "parameters; the list given for it has no effect");
      }
      for (const auto& group :
           std::get<std::shared_ptr<Optimizer>>(recipe.optimizer)->param_groups()) {
        for (const at::Tensor& tensor : group.params()) claim_handle(recipe, tensor);
      }
      return;
    }
    if (recipe.name().empty()) return;
    if (handles.empty() && recipe.settings.match.empty()) {
      throw UsageError(title(recipe.name()) + " has no parameters; give it `params` or `match`");
    }
    for (const at::Tensor& tensor : handles) claim_handle(recipe, tensor);
    const auto warn = [&](const std::string& miss) {
      log_(LogLevel::warning, title(recipe.name()) + ": " + miss);
    };
    for (const size_t index : inventory_.select(recipe.settings.match, warn)) claim(recipe, index);
  }

  /// The main optimizer takes what is left, unless it is an object.
  void claim_rest(Recipe& main) {
    if (main.optimizer_origin == Origin::object || main.optimizer_origin == Origin::none) return;
    for (size_t index = 0; index < owners_.size(); ++index) {
      if (owners_[index] == nullptr) claim(main, index);
    }
  }

 private:
  void claim_handle(Recipe& recipe, const at::Tensor& tensor) {
    if (inventory_.is_buffer(tensor) && !tensor.requires_grad()) return;
    claim(recipe, index_of(inventory_, tensor, title(recipe.name())));
  }

  /// A model's parameters() lists a tied one twice, so that is no mistake.
  void claim(Recipe& recipe, size_t index) {
    if (owners_[index] == &recipe) return;
    if (owners_[index] != nullptr) {
      throw UsageError("\"" + inventory_.parameters()[index].name() + "\" belongs to both " +
                       title(owners_[index]->name()) + " and " + title(recipe.name()) +
                       "; give it to one");
    }
    owners_[index] = &recipe;
    recipe.members.push_back(index);
  }

  const Inventory& inventory_;
  const LogSink& log_;
  std::vector<const Recipe*> owners_;
};

}  // namespace

config::ResolveOptions resolve_options(const EngineOptions& options, int world_size) {
  config::ResolveOptions resolve{.world_size = world_size,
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

std::vector<Recipe> write_recipes(const config::Settings& settings, const EngineOptions& options,
                                  const Inventory& inventory, const LogSink& log) {
  std::vector<NamedOptimizer> arguments = arguments_of(options);
  for (const config::TrainerSettings& each : settings.optimizers) {
    if (std::ranges::count(arguments, each.name, &NamedOptimizer::name) == 0) {
      arguments.push_back({.name = each.name});
    }
  }
  std::vector<Recipe> recipes;
  for (const NamedOptimizer& each : arguments) {
    const auto configured =
        std::ranges::find(settings.optimizers, each.name, &config::TrainerSettings::name);
    config::TrainerSettings base;
    base.name = each.name;
    base.gradient_clipping = settings.optimizers.front().gradient_clipping;
    recipes.push_back(combine(configured != settings.optimizers.end() ? *configured : base, each));
    check_ownership(recipes.back(), settings, !each.parameter_groups.empty());
  }
  Claims claims(inventory, log);
  for (size_t i = 0; i < recipes.size(); ++i) claims.claim_listed(recipes[i], arguments[i].params);
  claims.claim_rest(recipes.front());
  if (recipes.front().optimizer_origin == Origin::none) recipes.erase(recipes.begin());
  for (Recipe& recipe : recipes) {
    recipe.following = follow(recipe.rules, recipe.members, inventory, recipe.name(), log);
  }
  return recipes;
}

}  // namespace tessera::optim
