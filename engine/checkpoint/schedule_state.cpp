#include "engine/checkpoint/schedule_state.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>

#include "engine/checkpoint/group_options.h"

namespace tessera::checkpoints {
namespace {

using optim::Managed;
using optim::Scheduling;

constexpr const char* kOwnGroups = "set load_lr_scheduler_states to false";

/// By saved group, the parameters that the optimizer takes into it. `placed` marks those that a
/// saved group has taken.
std::vector<std::vector<size_t>> saved_members(const EngineCore& core, size_t optimizer,
                                               const Json::array_t& groups, bool has_added,
                                               std::vector<bool>& placed) {
  std::vector<std::vector<size_t>> members(groups.size());
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const Json& name : elements_of(groups[group].at("parameters"))) {
      const std::optional<size_t> index = core.inventory->look_up(name);
      if (!index || placed[*index]) continue;
      const std::optional<optim::Seat>& seat = core.optimizers->seat(*index);
      if (seat ? seat->optimizer != optimizer : !has_added) continue;
      placed[*index] = true;
      members[group].push_back(*index);
    }
  }
  return members;
}

/// The optimizer keeps its groups, and each goes on from a saved one that had its parameters.
std::vector<Pairing> pair_own_groups(EngineCore& core, size_t optimizer,
                                     const std::vector<std::vector<size_t>>& members) {
  const Managed& managed = core.optimizers->all()[optimizer];
  std::vector<std::optional<size_t>> sources(managed.object()->param_groups().size());
  for (size_t saved = 0; saved < members.size(); ++saved) {
    for (const size_t index : members[saved]) {
      const size_t own = core.optimizers->seat(index)->group;
      if (!sources[own] || own == saved) sources[own] = saved;
    }
  }
  std::vector<Pairing> pairings;
  for (size_t own = 0; own < sources.size(); ++own) {
    pairings.push_back(
        {.saved = sources[own].value_or(std::min(own, members.size() - 1)), .is_own = true});
    if (own < managed.first_groups().size()) pairings.back().first = own;
  }
  return pairings;
}

/// The optimizer takes the saved groups.
std::vector<Pairing> pair_saved_groups(EngineCore& core, size_t optimizer, const Json& saved,
                                       const std::vector<std::vector<size_t>>& members) {
  const Managed& managed = core.optimizers->all()[optimizer];
  const Json::array_t& firsts = elements_of(saved.at("first_hyperparameters"));
  const auto is_like = [&](const Json& numbers, const Managed::FirstGroup& first) {
    return numbers == Json(managed.hyperparameters(*first.options));
  };
  const bool is_set_up_alike = std::ranges::equal(firsts, managed.first_groups(), is_like);
  std::vector<Pairing> pairings;
  for (size_t group = 0; group < members.size(); ++group) {
    Pairing& pairing = pairings.emplace_back(Pairing{.saved = group});
    const optim::Seat here{optimizer, group};
    if (group >= std::min(firsts.size(), managed.first_groups().size())) {
      const auto sits_here = [&](size_t index) { return core.optimizers->seat(index) == here; };
      pairing.is_own =
          group >= managed.first_groups().size() && std::ranges::any_of(members[group], sits_here);
      continue;
    }
    pairing.first = group;
    for (const size_t index : members[group]) {
      const std::optional<optim::Seat>& seat = core.optimizers->first_seat(index);
      if (is_set_up_alike || !seat || seat->optimizer != optimizer) continue;
      pairing.first = seat->group;
      if (seat == here) break;
    }
  }
  return pairings;
}

/// The optimizer keeps the groups that it was set up with, unless either run has changed its own.
std::vector<Pairing> plan_groups(Restoration& restoration, size_t optimizer, const Json& saved,
                                 const std::set<std::string>& missing, std::vector<bool>& placed) {
  EngineCore& core = restoration.core();
  Managed& managed = core.optimizers->all()[optimizer];
  const std::string whom = optim::title(managed.name());
  const Json::array_t& groups = elements_of(saved.at("groups"));
  const size_t present = managed.object()->param_groups().size();
  const size_t first_groups = elements_of(saved.at("first_hyperparameters")).size();
  const bool has_added = groups.size() > first_groups;
  const std::vector<std::vector<size_t>> members =
      saved_members(core, optimizer, groups, has_added, placed);
  // Where the checkpoint does not say, only another number of groups rules it out.
  const bool had_regrouped = has_added || saved.value("regrouped", groups.size() == present);
  if (!had_regrouped && !groups.empty() && !core.optimizers->has_regrouped(optimizer)) {
    return pair_own_groups(core, optimizer, members);
  }
  if (groups.size() < managed.first_groups().size() || first_groups > present) {
    restoration.refuse(
        c10::str("has ", groups.size(), " parameter groups for ", whom, ", which has ", present),
        c10::str("give it the same groups, or ", kOwnGroups));
  }
  std::optional<size_t> displaced;  // One that leaves the place that this run gave it.
  for (size_t group = 0; group < std::min(first_groups, groups.size()); ++group) {
    for (const size_t index : members[group]) {
      const std::optional<optim::Seat>& seat = core.optimizers->seat(index);
      if (seat && seat->group != group) displaced = index;
    }
  }
  // Another algorithm may need groups of its own, as Muon does.
  const bool same_algorithm = saved.at("algorithm") == managed.algorithm();
  if (!has_added && present == groups.size() &&
      (!same_algorithm || (!displaced && !core.optimizers->has_regrouped(optimizer)))) {
    return pair_own_groups(core, optimizer, members);
  }
  for (size_t index = 0; index < placed.size(); ++index) {
    const std::optional<optim::Seat>& seat = core.optimizers->seat(index);
    if (placed[index] || !seat || seat->optimizer != optimizer || seat->group < groups.size())
      continue;
    displaced = index;
    const std::string& name = core.inventory->parameters()[index].name();
    if (!missing.contains(name)) continue;
    restoration.refuse(
        c10::str("has neither \"", name, "\" nor its group ", seat->group, " of ", whom),
        c10::str("add that group after loading, or ", kOwnGroups));
  }
  if (displaced) {
    restoration.log_later(LogLevel::notice,
                          c10::str(whom, " takes the saved run's groups, which moves \"",
                                   core.inventory->parameters()[*displaced].name(),
                                   "\"; to keep its own, ", kOwnGroups));
  }
  restoration.later([&managed, members] { managed.regroup(members); });
  return pair_saved_groups(core, optimizer, saved, members);
}

/// Without its groups.
Scheduling::Progress position_of(const Restoration& restoration, const Json& schedule) {
  Scheduling::Progress progress{
      .kind = schedule.at("kind"),
      .attachments = restoration.count(schedule, "attachments"),
      .applied = restoration.count(schedule, "applied"),
      .steps = restoration.count(schedule, "steps", 0, std::numeric_limits<unsigned>::max())};
  for (const Json& metric : elements_of(schedule.at("metrics"))) {
    progress.metrics.push_back(to_double(metric));
  }
  return progress;
}

}  // namespace

Json describe_schedule(EngineCore& core, size_t optimizer) {
  Managed& managed = core.optimizers->all()[optimizer];
  const Scheduling::Progress progress = managed.scheduling().progress();
  Json groups = Json::array();
  for (const optim::OptimizerParamGroup& group : managed.object()->param_groups()) {
    Json& names = groups.emplace_back()["parameters"] = Json::array();
    for (const at::Tensor& tensor : group.params()) {
      const std::optional<size_t> index = core.inventory->find(tensor);
      if (index) names.push_back(core.inventory->parameters()[*index].name());
    }
  }
  Json metrics = Json::array();
  for (const double metric : progress.metrics) metrics.push_back(from_double(metric));
  Json entry = {{"groups", std::move(groups)},
                {"regrouped", core.optimizers->has_regrouped(optimizer)},
                {"schedule",
                 {{"kind", progress.kind},
                  {"attachments", progress.attachments},
                  {"applied", progress.applied},
                  {"steps", progress.steps},
                  {"metrics", metrics}}}};
  describe_options(entry, managed);
  return entry;
}

const Json& saved_entry(const Restoration& restoration, const Reader& reader,
                        const Managed& managed, const char* option) {
  const Json& all = reader.manifest().at("optimizers");
  if (all.contains(managed.name())) return all[managed.name()];
  restoration.refuse("has nothing for " + optim::title(managed.name()),
                     c10::str("set ", option, " to false to load the rest"));
}

void plan_schedules(Restoration& restoration, const Reader& reader,
                    const std::vector<std::string>& missing) {
  optim::Optimizers& optimizers = *restoration.core().optimizers;
  const std::set<std::string> absent(missing.begin(), missing.end());
  std::vector<bool> placed(restoration.core().inventory->parameters().size());
  for (size_t optimizer = 0; optimizer < optimizers.all().size(); ++optimizer) {
    Managed& managed = optimizers.all()[optimizer];
    const Json& saved = saved_entry(restoration, reader, managed, "load_lr_scheduler_states");
    const std::vector<Pairing> pairings =
        plan_groups(restoration, optimizer, saved, absent, placed);
    const Scheduling::Progress progress = plan_options(
        restoration, managed, saved, pairings, position_of(restoration, saved.at("schedule")));
    restoration.later([&managed, progress] { managed.scheduling().resume(progress); });
  }
  restoration.later([&optimizers] { optimizers.rescan(); });
}

}  // namespace tessera::checkpoints
