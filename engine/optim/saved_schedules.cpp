#include "engine/optim/saved_schedules.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>

#include "engine/optim/saved_options.h"

namespace tessera::optim {

using checkpoints::elements_of;
using checkpoints::from_double;
using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::Reader;
using checkpoints::to_double;

namespace {

constexpr const char* kOwnGroups = "set load_lr_scheduler_states to false";

/// By saved group, the parameters that the optimizer takes into it. `placed` marks those that a
/// saved group has taken.
std::vector<std::vector<size_t>> saved_members(Optimizers& optimizers, size_t optimizer,
                                               const Json::array_t& groups, bool has_added,
                                               std::vector<bool>& placed) {
  std::vector<std::vector<size_t>> members(groups.size());
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const Json& name : elements_of(groups[group].at("parameters"))) {
      const std::optional<size_t> index = optimizers.model().look_up(name);
      if (!index || placed[*index]) continue;
      const std::optional<GroupIndex>& place = optimizers.group_of(*index);
      if (place ? place->optimizer != optimizer : !has_added) continue;
      placed[*index] = true;
      members[group].push_back(*index);
    }
  }
  return members;
}

/// The optimizer keeps its groups, and each goes on from a saved one that had its parameters.
std::vector<Pairing> pair_own_groups(Optimizers& optimizers, size_t optimizer,
                                     const std::vector<std::vector<size_t>>& members) {
  const EngineOptimizer& engine_optimizer = optimizers.all()[optimizer];
  std::vector<std::optional<size_t>> sources(engine_optimizer.object()->param_groups().size());
  for (size_t saved = 0; saved < members.size(); ++saved) {
    for (const size_t index : members[saved]) {
      const size_t own = optimizers.group_of(index)->group;
      if (!sources[own] || own == saved) sources[own] = saved;
    }
  }
  std::vector<Pairing> pairings;
  for (size_t own = 0; own < sources.size(); ++own) {
    pairings.push_back(
        {.saved = sources[own].value_or(std::min(own, members.size() - 1)), .is_own = true});
    if (own < engine_optimizer.first_groups().size()) pairings.back().first = own;
  }
  return pairings;
}

/// The optimizer takes the saved groups.
std::vector<Pairing> pair_saved_groups(Optimizers& optimizers, size_t optimizer, const Json& saved,
                                       const std::vector<std::vector<size_t>>& members) {
  const EngineOptimizer& engine_optimizer = optimizers.all()[optimizer];
  const Json::array_t& firsts = elements_of(saved.at("first_hyperparameters"));
  const auto is_like = [&](const Json& numbers, const EngineOptimizer::FirstGroup& first) {
    return numbers == Json(engine_optimizer.hyperparameters(*first.options));
  };
  const bool is_set_up_alike = std::ranges::equal(firsts, engine_optimizer.first_groups(), is_like);
  std::vector<Pairing> pairings;
  for (size_t group = 0; group < members.size(); ++group) {
    Pairing& pairing = pairings.emplace_back(Pairing{.saved = group});
    const GroupIndex here{optimizer, group};
    if (group >= std::min(firsts.size(), engine_optimizer.first_groups().size())) {
      const auto sits_here = [&](size_t index) { return optimizers.group_of(index) == here; };
      pairing.is_own = group >= engine_optimizer.first_groups().size() &&
                       std::ranges::any_of(members[group], sits_here);
      continue;
    }
    pairing.first = group;
    for (const size_t index : members[group]) {
      const std::optional<GroupIndex>& place = optimizers.first_group_of(index);
      if (is_set_up_alike || !place || place->optimizer != optimizer) continue;
      pairing.first = place->group;
      if (place == here) break;
    }
  }
  return pairings;
}

/// The optimizer keeps the groups that it was set up with, unless either run has changed its own.
std::vector<Pairing> plan_groups(LoadPlan& plan, Optimizers& optimizers, size_t optimizer,
                                 const Json& saved, const std::set<std::string>& missing,
                                 std::vector<bool>& placed) {
  EngineOptimizer& engine_optimizer = optimizers.all()[optimizer];
  const std::string whom = title(engine_optimizer.name());
  const Json::array_t& groups = elements_of(saved.at("groups"));
  const size_t present = engine_optimizer.object()->param_groups().size();
  const size_t first_groups = elements_of(saved.at("first_hyperparameters")).size();
  const bool has_added = groups.size() > first_groups;
  const std::vector<std::vector<size_t>> members =
      saved_members(optimizers, optimizer, groups, has_added, placed);
  // Where the checkpoint does not say, only another number of groups rules it out.
  const bool had_regrouped = has_added || saved.value("regrouped", groups.size() == present);
  if (!had_regrouped && !groups.empty() && !optimizers.has_regrouped(optimizer)) {
    return pair_own_groups(optimizers, optimizer, members);
  }
  if (groups.size() < engine_optimizer.first_groups().size() || first_groups > present) {
    plan.refuse(
        c10::str("has ", groups.size(), " parameter groups for ", whom, ", which has ", present),
        c10::str("give it the same groups, or ", kOwnGroups));
  }
  std::optional<size_t> displaced;  // One that leaves the place that this run gave it.
  for (size_t group = 0; group < std::min(first_groups, groups.size()); ++group) {
    for (const size_t index : members[group]) {
      const std::optional<GroupIndex>& place = optimizers.group_of(index);
      if (place && place->group != group) displaced = index;
    }
  }
  // Another algorithm may need groups of its own, as Muon does.
  const bool same_algorithm = saved.at("algorithm") == engine_optimizer.algorithm();
  if (!has_added && present == groups.size() &&
      (!same_algorithm || (!displaced && !optimizers.has_regrouped(optimizer)))) {
    return pair_own_groups(optimizers, optimizer, members);
  }
  for (size_t index = 0; index < placed.size(); ++index) {
    const std::optional<GroupIndex>& place = optimizers.group_of(index);
    if (placed[index] || !place || place->optimizer != optimizer || place->group < groups.size())
      continue;
    displaced = index;
    const std::string& name = optimizers.model().parameters()[index].name();
    if (!missing.contains(name)) continue;
    plan.refuse(c10::str("has neither \"", name, "\" nor its group ", place->group, " of ", whom),
                c10::str("add that group after loading, or ", kOwnGroups));
  }
  if (displaced) {
    plan.log_later(LogLevel::notice, c10::str(whom, " takes the saved run's groups, which moves \"",
                                              optimizers.model().parameters()[*displaced].name(),
                                              "\"; to keep its own, ", kOwnGroups));
  }
  plan.later([&engine_optimizer, members] { engine_optimizer.regroup(members); });
  return pair_saved_groups(optimizers, optimizer, saved, members);
}

/// Without its groups.
Scheduling::Progress position_of(const LoadPlan& plan, const Json& schedule) {
  Scheduling::Progress progress{
      .kind = schedule.at("kind"),
      .attachments = plan.count(schedule, "attachments"),
      .applied = plan.count(schedule, "applied"),
      .steps = plan.count(schedule, "steps", 0, std::numeric_limits<unsigned>::max())};
  for (const Json& metric : elements_of(schedule.at("metrics"))) {
    progress.metrics.push_back(to_double(metric));
  }
  return progress;
}

}  // namespace

Json describe_schedule(Optimizers& optimizers, size_t optimizer) {
  EngineOptimizer& engine_optimizer = optimizers.all()[optimizer];
  const Scheduling::Progress progress = engine_optimizer.scheduling().progress();
  Json groups = Json::array();
  for (const OptimizerParamGroup& group : engine_optimizer.object()->param_groups()) {
    Json& names = groups.emplace_back()["parameters"] = Json::array();
    for (const at::Tensor& tensor : group.params()) {
      const std::optional<size_t> index = optimizers.model().find(tensor);
      if (index) names.push_back(optimizers.model().parameters()[*index].name());
    }
  }
  Json metrics = Json::array();
  for (const double metric : progress.metrics) metrics.push_back(from_double(metric));
  Json entry = {{"groups", std::move(groups)},
                {"regrouped", optimizers.has_regrouped(optimizer)},
                {"schedule",
                 {{"kind", progress.kind},
                  {"attachments", progress.attachments},
                  {"applied", progress.applied},
                  {"steps", progress.steps},
                  {"metrics", metrics}}}};
  describe_options(entry, engine_optimizer);
  return entry;
}

const Json& saved_entry(const LoadPlan& plan, const Reader& reader,
                        const EngineOptimizer& engine_optimizer, const char* option) {
  const Json& all = reader.manifest().at("optimizers");
  if (all.contains(engine_optimizer.name())) return all[engine_optimizer.name()];
  plan.refuse("has nothing for " + title(engine_optimizer.name()),
              c10::str("set ", option, " to false to load the rest"));
}

void plan_schedules(LoadPlan& plan, Optimizers& optimizers, const Reader& reader,
                    const std::vector<std::string>& missing) {
  const std::set<std::string> absent(missing.begin(), missing.end());
  std::vector<bool> placed(optimizers.model().parameters().size());
  for (size_t optimizer = 0; optimizer < optimizers.all().size(); ++optimizer) {
    EngineOptimizer& engine_optimizer = optimizers.all()[optimizer];
    const Json& saved = saved_entry(plan, reader, engine_optimizer, "load_lr_scheduler_states");
    const std::vector<Pairing> pairings =
        plan_groups(plan, optimizers, optimizer, saved, absent, placed);
    const Scheduling::Progress progress = plan_options(plan, engine_optimizer, saved, pairings,
                                                       position_of(plan, saved.at("schedule")));
    plan.later([&engine_optimizer, progress] { engine_optimizer.scheduling().resume(progress); });
  }
  plan.later([&optimizers] { optimizers.rescan(); });
}

}  // namespace tessera::optim
