#include "engine/checkpoint/optimizer_state.h"

#include <ATen/ops/empty.h>

#include "engine/checkpoint/archive.h"
#include "engine/checkpoint/opaque_state.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

using optim::Managed;
using optim::Scheduling;

/// Two optimizers' states mean the same if this is the same.
std::string algorithm_of(Managed& managed) {
  const optim::Optimizer& object = *managed.object();
  if (managed.opaque() != nullptr) return c10::demangle(typeid(object).name());
  constexpr std::array kNames = {"Adam", "SGD", "Lion", "Adagrad", "RMSprop"};
  return kNames.at(optim::rule_of(object, object.defaults()).index());
}

Json doubles_json(const std::vector<double>& values) {
  Json list = Json::array();
  for (const double value : values) list.push_back(from_double(value));
  return list;
}

/// Null unless the options serialise themselves, and without tensors.
Json describe_options(const optim::OptimizerOptions& options) {
  torch::serialize::OutputArchive archive;
  try {
    options.serialize(archive);
    return to_tree(archive, [](const std::string& /*path*/, const at::Tensor& /*tensor*/) -> Json {
      TORCH_CHECK(false);
    });
  } catch (const c10::Error&) {
    return {};  // LibTorch's base class throws.
  }
}

/// All of them if they were saved by the same algorithm, and otherwise those that any has.
void restore_options(optim::OptimizerOptions& options, const Json& group, bool same_algorithm) {
  if (same_algorithm && !group.value("options", Json()).is_null()) {
    torch::serialize::InputArchive archive;
    from_tree(group["options"], {}, archive);
    options.serialize(archive);
  }
  if (group.contains("weight_decay")) optim::set_decay(options, group["weight_decay"]);
  if (same_algorithm && group.contains("momentum")) optim::set_momentum(options, group["momentum"]);
}

Json describe_groups(Managed& managed, const Scheduling::Progress& progress,
                     const Inventory& inventory) {
  Json groups = Json::array();
  for (const optim::OptimizerParamGroup& group : managed.object()->param_groups()) {
    const Scheduling::Group& rates = progress.groups.at(groups.size());
    Json entry = {{"parameters", Json::array()}, {"base", rates.base}, {"lr_mult", rates.lr_mult}};
    for (const at::Tensor& tensor : group.params()) {
      if (const auto index = inventory.find(tensor)) {
        entry["parameters"].push_back(inventory.parameters()[*index].name());
      }
    }
    if (const auto rate = optim::rate_of(group.options())) entry["lr"] = *rate;
    if (const auto decay = optim::decay_of(group.options())) entry["weight_decay"] = *decay;
    if (const auto momentum = optim::momentum_of(group.options())) entry["momentum"] = *momentum;
    entry["options"] = describe_options(group.options());
    groups.push_back(std::move(entry));
  }
  return groups;
}

/// The saved entry of each of the engine's optimizers, which must all be there.
const Json& saved_entry(const Restoration& restoration, const Reader& reader,
                        const Managed& managed, const char* option) {
  const Json& all = reader.manifest().at("optimizers");
  if (all.contains(managed.name())) return all[managed.name()];
  restoration.refuse("has nothing for " + optim::title(managed.name()),
                     c10::str("set ", option, " to false to load the rest"));
}

std::optional<double> optional_at(const Json& object, const char* key) {
  return object.contains(key) ? std::optional(object[key].get<double>()) : std::nullopt;
}

void plan_schedule(Restoration& restoration, Managed& managed, const Json& saved) {
  EngineCore& core = restoration.core();
  const Json& groups = saved.at("groups");
  const size_t present = managed.object()->param_groups().size();
  const auto first_groups = saved.at("first_hyperparameters").size();
  if (groups.size() < managed.first_hyperparameters().size() || first_groups > present) {
    restoration.refuse(c10::str("has ", groups.size(), " parameter groups for ",
                                optim::title(managed.name()), ", which has ", present),
                       "give it the same groups, or set load_lr_scheduler_states to false");
  }
  const Json& schedule = saved.at("schedule");
  Scheduling::Progress progress{.kind = schedule.at("kind"),
                                .attachments = schedule.at("attachments"),
                                .applied = schedule.at("applied"),
                                .steps = schedule.at("steps")};
  for (const Json& metric : schedule.at("metrics")) progress.metrics.push_back(to_double(metric));
  std::vector<std::vector<size_t>> members(groups.size());
  for (const Json& group : groups) {
    for (const Json& name : group.at("parameters")) {
      if (const auto index = core.inventory->look_up(name))
        members[progress.groups.size()].push_back(*index);
    }
    progress.groups.push_back({group.at("base"), group.at("lr_mult")});
    progress.rates.push_back(optional_at(group, "lr"));
  }
  const bool same_algorithm = saved.at("algorithm") == algorithm_of(managed);
  const bool reconfigured =
      saved.at("first_hyperparameters") != Json(managed.first_hyperparameters());
  restoration.later([=, &managed, &core] {
    if (reconfigured) {
      core.log(LogLevel::notice, optim::title(managed.name()) +
                                     " is set up with other hyperparameters than in the " +
                                     "saved run, and takes the checkpoint's; to keep its " +
                                     "own, set load_lr_scheduler_states to false");
    }
    managed.regroup(members, first_groups);
    for (size_t group = 0; group < groups.size(); ++group) {
      restore_options(managed.object()->param_groups()[group].options(), groups[group],
                      same_algorithm);
    }
    managed.scheduling().resume(progress);
    core.optimizers->rescan();
  });
}

void plan_fused_state(Restoration& restoration, const Reader& reader, zero::Parameter& parameter,
                      int64_t steps) {
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const Stored* stored = steps > 0 ? reader.find(slot_prefix(slot) + parameter.name) : nullptr;
    if (stored == nullptr && parameter.steps == 0) continue;
    if (stored == nullptr && !parameter.unit->has_state(slot)) continue;
    restoration.stream_into(
        parameter, stored,
        [ unit = parameter.unit, slot ]() -> auto& { return unit->state(slot); });
  }
  restoration.later([&parameter, steps] { parameter.steps = steps; });
}

}  // namespace

void add_part(Draft& draft, const std::string& name, const zero::Parameter& parameter,
              at::ScalarType dtype, const std::function<at::Tensor(Range)>& read) {
  const int rank = parameter.unit->plan().rank;
  const int64_t first = parameter.range.begin;
  const Range own =
      parameter.range.empty() ? parameter.range : parameter.range & parameter.unit->shard(rank);
  // Rank 0 lists a tensor without elements.
  if (own.empty() && !(parameter.range.empty() && rank == 0)) return;
  draft.entries.push_back({name,
                           Shape::of(parameter.sizes, parameter.strides),
                           {own.begin - first, own.end - first},
                           dtype,
                           [read, first](Range part) {
                             return read({part.begin + first, part.end + first});
                           }});
}

void add_shard(Draft& draft, const std::string& name, const zero::Parameter& parameter,
               offload::Array& array) {
  add_part(draft, name, parameter, array.dtype(), [&array](Range part) {
    if (array.rests_on(at::kCPU)) return array[part];
    at::Tensor values = at::empty({part.size()}, array.dtype());
    array.read(part, values);
    return values;
  });
}

void draft_optimizers(Draft& draft, EngineCore& core) {
  Json& all = draft.common["optimizers"] = Json::object();
  for (Managed& managed : core.optimizers->all()) {
    const Scheduling::Progress progress = managed.scheduling().progress();
    all[managed.name()] = {{"algorithm", algorithm_of(managed)},
                           {"first_hyperparameters", managed.first_hyperparameters()},
                           {"groups", describe_groups(managed, progress, *core.inventory)},
                           {"norm", from_double(managed.norm)},
                           {"steps", Json::object()},
                           {"schedule",
                            {{"kind", progress.kind},
                             {"attachments", progress.attachments},
                             {"applied", progress.applied},
                             {"steps", progress.steps},
                             {"metrics", doubles_json(progress.metrics)}}}};
    if (managed.opaque() != nullptr) draft_opaque(draft, core, managed);
  }
  for (const zero::Parameter& parameter : core.shards->parameters()) {
    const std::optional<optim::Seat>& seat = core.optimizers->seat(parameter.index);
    if (!seat || parameter.steps == 0) continue;
    Managed& managed = core.optimizers->all()[seat->optimizer];
    all[managed.name()]["steps"][parameter.name] = parameter.steps;
    for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
      if (kernels::state_name(managed.rule(seat->group), slot) == nullptr) continue;
      add_shard(draft, slot_prefix(slot) + parameter.name, parameter, parameter.unit->state(slot));
    }
  }
}

void plan_schedules(Restoration& restoration, const Reader& reader) {
  for (Managed& managed : restoration.core().optimizers->all()) {
    plan_schedule(restoration, managed,
                  saved_entry(restoration, reader, managed, "load_lr_scheduler_states"));
  }
}

void plan_optimizer_states(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  std::vector<int64_t> steps(core.shards->parameters().size());
  for (size_t optimizer = 0; optimizer < core.optimizers->all().size(); ++optimizer) {
    Managed& managed = core.optimizers->all()[optimizer];
    const Json& saved = saved_entry(restoration, reader, managed, "load_optimizer_states");
    if (saved.at("algorithm") != algorithm_of(managed)) {
      restoration.refuse(
          c10::str("has the state of ", files::excerpt(saved["algorithm"].get<std::string>()),
                   " where ", optim::title(managed.name()), " is ", algorithm_of(managed)),
          "set load_optimizer_states to false to load the rest");
    }
    restoration.later([&managed, norm = to_double(saved.at("norm"))] { managed.norm = norm; });
    if (managed.opaque() != nullptr) plan_opaque(restoration, reader, managed);
    for (const auto& [name, count] : saved.at("steps").items()) {
      const std::optional<size_t> index = core.inventory->look_up(name);
      if (!index) continue;
      const std::optional<optim::Seat>& seat = core.optimizers->seat(*index);
      if (seat && seat->optimizer != optimizer) {
        restoration.refuse("has \"" + name + "\" in " + optim::title(managed.name()) +
                               ", and the engine in another",
                           "give it to the same, or set load_optimizer_states to false");
      }
      steps[*index] = count.get<int64_t>();
    }
  }
  for (zero::Parameter& parameter : core.shards->parameters()) {
    plan_fused_state(restoration, reader, parameter, steps[parameter.index]);
  }
}

}  // namespace tessera::checkpoints
