#include "engine/checkpoint/schedule_state.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "engine/checkpoint/archive.h"

namespace tessera::checkpoints {
namespace {

using optim::Managed;
using optim::Scheduling;

constexpr const char* kOwnGroups = "set load_lr_scheduler_states to false";

/// Null unless the options serialise themselves, and without tensors.
Json describe_options(const optim::OptimizerOptions& options) {
  torch::serialize::OutputArchive archive;
  try {
    options.serialize(archive);
    return to_tree(archive, [](const at::Tensor& /*tensor*/) -> Json { TORCH_CHECK(false); });
  } catch (const c10::Error&) {
    return {};  // LibTorch's base class throws.
  }
}

/// All of them if they were saved by the same algorithm, and otherwise those that any has.
void restore_options(optim::OptimizerOptions& options, const Json& group, bool same_algorithm) {
  if (same_algorithm && !group.value("options", Json()).is_null()) {
    torch::serialize::InputArchive archive;
    from_tree(
        group["options"],
        [](const Json& /*stand_in*/) -> at::Tensor {
          TORCH_CHECK(false, "options hold no tensor");
        },
        archive);
    options.serialize(archive);
  }
  if (group.contains("weight_decay")) optim::set_decay(options, to_double(group["weight_decay"]));
  if (same_algorithm && group.contains("momentum"))
    optim::set_momentum(options, to_double(group["momentum"]));
}

Json describe_group(const optim::OptimizerParamGroup& group, const Scheduling::Group& rates,
                    const Inventory& inventory) {
  const optim::OptimizerOptions& options = group.options();
  Json entry = {{"parameters", Json::array()},
                {"base", from_double(rates.base)},
                {"lr_mult", rates.lr_mult},
                {"options", describe_options(options)}};
  for (const at::Tensor& tensor : group.params()) {
    if (const auto index = inventory.find(tensor)) {
      entry["parameters"].push_back(inventory.parameters()[*index].name());
    }
  }
  if (const auto rate = optim::rate_of(options)) entry["lr"] = from_double(*rate);
  if (const auto decay = optim::decay_of(options)) entry["weight_decay"] = from_double(*decay);
  if (const auto momentum = optim::momentum_of(options)) entry["momentum"] = from_double(*momentum);
  return entry;
}

/// Options are restored by the position of their group, so each parameter must sit where it sat.
/// `placed` marks the parameters that a saved group has taken.
void plan_groups(Restoration& restoration, size_t optimizer, const Json& saved,
                 const std::vector<std::string>& missing, std::vector<bool>& placed) {
  EngineCore& core = restoration.core();
  Managed& managed = core.optimizers->all()[optimizer];
  const std::string whom = optim::title(managed.name());
  const Json::array_t& groups = elements_of(saved.at("groups"));
  const size_t present = managed.object()->param_groups().size();
  const size_t first_groups = elements_of(saved.at("first_hyperparameters")).size();
  if (groups.size() < managed.first_hyperparameters().size() || first_groups > present) {
    restoration.refuse(
        c10::str("has ", groups.size(), " parameter groups for ", whom, ", which has ", present),
        c10::str("give it the same groups, or ", kOwnGroups));
  }
  const bool has_added = groups.size() > first_groups;
  std::vector<std::vector<size_t>> members(groups.size());
  std::optional<size_t> displaced;  // One that leaves the place that this run gave it.
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const Json& name : elements_of(groups[group].at("parameters"))) {
      const std::optional<size_t> index = core.inventory->look_up(name);
      if (!index || placed[*index]) continue;
      const std::optional<optim::Seat>& seat = core.optimizers->seat(*index);
      if (seat ? seat->optimizer != optimizer : !has_added) continue;
      placed[*index] = true;
      members[group].push_back(*index);
      if (seat && seat->group != group && group < first_groups) displaced = index;
    }
  }
  // Another algorithm may need groups of its own, as Muon does.
  if (!has_added && present == groups.size() &&
      (!displaced || saved.at("algorithm") != managed.algorithm())) {
    return;
  }
  for (size_t index = 0; index < placed.size(); ++index) {
    const std::optional<optim::Seat>& seat = core.optimizers->seat(index);
    if (placed[index] || !seat || seat->optimizer != optimizer || seat->group < groups.size())
      continue;
    displaced = index;
    const std::string& name = core.inventory->parameters()[index].name();
    if (std::ranges::count(missing, name) == 0) continue;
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
}

void plan_options(Restoration& restoration, Managed& managed, const Json& saved) {
  const Json& groups = saved.at("groups");
  const bool same_algorithm = saved.at("algorithm") == managed.algorithm();
  const optim::Optimizer& object = *managed.object();
  // On copies first, so that what cannot be read is refused.
  for (size_t group = 0; group < groups.size(); ++group) {
    const bool exists = group < object.param_groups().size();
    const optim::OptimizerOptions& options =
        exists ? object.param_groups()[group].options() : object.defaults();
    restore_options(*options.clone(), groups[group], same_algorithm);
  }
  if (saved.at("first_hyperparameters") != Json(managed.first_hyperparameters())) {
    restoration.log_later(
        LogLevel::notice,
        c10::str(optim::title(managed.name()), " is set up with other hyperparameters than in the ",
                 "saved run, and takes the checkpoint's; to keep its own, ", kOwnGroups));
  }
  restoration.later([&managed, &groups, same_algorithm] {
    for (size_t group = 0; group < groups.size(); ++group) {
      restore_options(managed.object()->param_groups()[group].options(), groups[group],
                      same_algorithm);
    }
  });
}

void plan_position(Restoration& restoration, Managed& managed, const Json& saved) {
  const Json& schedule = saved.at("schedule");
  Scheduling::Progress progress{
      .kind = schedule.at("kind"),
      .attachments = restoration.count(schedule, "attachments"),
      .applied = restoration.count(schedule, "applied"),
      .steps = restoration.count(schedule, "steps", 0, std::numeric_limits<unsigned>::max())};
  for (const Json& metric : elements_of(schedule.at("metrics"))) {
    progress.metrics.push_back(to_double(metric));
  }
  for (const Json& group : saved.at("groups")) {
    progress.groups.push_back({to_double(group.at("base")), restoration.amount(group, "lr_mult")});
    progress.rates.emplace_back();
    if (group.contains("lr")) progress.rates.back() = to_double(group["lr"]);
  }
  restoration.later([&managed, progress] { managed.scheduling().resume(progress); });
}

}  // namespace

Json describe_schedule(Managed& managed, const Inventory& inventory) {
  const Scheduling::Progress progress = managed.scheduling().progress();
  Json groups = Json::array();
  for (const optim::OptimizerParamGroup& group : managed.object()->param_groups()) {
    groups.push_back(describe_group(group, progress.groups.at(groups.size()), inventory));
  }
  Json metrics = Json::array();
  for (const double metric : progress.metrics) metrics.push_back(from_double(metric));
  return {{"first_hyperparameters", managed.first_hyperparameters()},
          {"groups", groups},
          {"schedule",
           {{"kind", progress.kind},
            {"attachments", progress.attachments},
            {"applied", progress.applied},
            {"steps", progress.steps},
            {"metrics", metrics}}}};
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
  std::vector<bool> placed(restoration.core().inventory->parameters().size());
  for (size_t optimizer = 0; optimizer < optimizers.all().size(); ++optimizer) {
    Managed& managed = optimizers.all()[optimizer];
    const Json& saved = saved_entry(restoration, reader, managed, "load_lr_scheduler_states");
    plan_groups(restoration, optimizer, saved, missing, placed);
    plan_options(restoration, managed, saved);
    plan_position(restoration, managed, saved);
  }
  restoration.later([&optimizers] { optimizers.rescan(); });
}

}  // namespace tessera::checkpoints
