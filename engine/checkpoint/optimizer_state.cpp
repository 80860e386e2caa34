#include "engine/checkpoint/optimizer_state.h"

#include <algorithm>

#include "engine/checkpoint/opaque_state.h"
#include "engine/checkpoint/schedule_state.h"

namespace tessera::checkpoints {
namespace {

using optim::Managed;

/// State that another optimizer made would be lost, or misread.
void require_same_owner(const Restoration& restoration, const Managed& managed, size_t parameter) {
  EngineCore& core = restoration.core();
  const std::optional<optim::Seat>& seat = core.optimizers->seat(parameter);
  if (!seat || &core.optimizers->all()[seat->optimizer] == &managed) return;
  restoration.refuse("has \"" + core.inventory->parameters()[parameter].name() + "\" in " +
                         optim::title(managed.name()) + ", and the engine in another",
                     "give it to the same, or set load_optimizer_states to false");
}

/// Moments that start from zero under a late step's bias correction would make far too long a step.
void require_moments(const Restoration& restoration, const Reader& reader, const Managed& managed,
                     const zero::Parameter& parameter) {
  const std::string algorithm = managed.algorithm();
  // SGD saves none while its momentum is 0.
  const int slots = algorithm == "Adam" ? 2 : algorithm == "SGD" ? 0 : 1;
  for (int slot = 0; slot < slots; ++slot) {
    if (restoration.find(reader, slot_prefix(slot), parameter) != nullptr) continue;
    restoration.refuse_manifest("lacks the optimizer state of \"" + parameter.name + "\"");
  }
}

/// `steps` is unset where the checkpoint has no state, and `held` says whether the engine has.
void plan_fused_state(Restoration& restoration, const Reader& reader, zero::Parameter& parameter,
                      std::optional<int64_t> steps, bool held) {
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const Stored* stored = steps ? restoration.find(reader, slot_prefix(slot), parameter) : nullptr;
    if (stored == nullptr && (!held || !parameter.unit->has_state(slot))) continue;
    restoration.stream_into(
        parameter, stored,
        [ unit = parameter.unit, slot ]() -> auto& { return unit->state(slot); });
  }
  restoration.later([&parameter, steps] { parameter.steps = steps.value_or(0); });
}

}  // namespace

void draft_optimizers(Draft& draft, EngineCore& core) {
  core.optimizers->take_in_edits();
  Json& all = draft.common["optimizers"] = Json::object();
  for (size_t optimizer = 0; optimizer < core.optimizers->all().size(); ++optimizer) {
    Managed& managed = core.optimizers->all()[optimizer];
    Json& entry = all[managed.name()] = describe_schedule(core, optimizer);
    entry["algorithm"] = managed.algorithm();
    entry["norm"] = from_double(managed.norm);
    entry["steps"] = Json::object();
    if (managed.opaque() != nullptr) draft_opaque(draft, core, managed);
  }
  for (const zero::Parameter& parameter : core.shards->parameters()) {
    const std::optional<optim::Seat>& seat = core.optimizers->seat(parameter.index);
    if (!seat) continue;
    Managed& managed = core.optimizers->all()[seat->optimizer];
    if (managed.opaque() != nullptr || !managed.state().holds(parameter.index)) continue;
    all[managed.name()]["steps"][parameter.name] = parameter.steps;
    for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
      if (kernels::state_name(managed.rule(seat->group), slot) == nullptr) continue;
      draft.add_shard(slot_prefix(slot) + parameter.name, parameter, parameter.unit->state(slot));
    }
  }
}

void plan_optimizer_states(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  std::vector<std::optional<int64_t>> steps(core.shards->parameters().size());
  std::vector<bool> held(steps.size());
  for (Managed& managed : core.optimizers->all()) {
    const Json& saved = saved_entry(restoration, reader, managed, "load_optimizer_states");
    if (saved.at("algorithm") != managed.algorithm()) {
      restoration.refuse(
          c10::str("has the state of ", files::excerpt(saved["algorithm"].get<std::string>()),
                   " where ", optim::title(managed.name()), " is ", managed.algorithm()),
          "set load_optimizer_states to false to load the rest");
    }
    restoration.later([&managed, norm = to_double(saved.at("norm"))] { managed.norm = norm; });
    if (managed.opaque() != nullptr) {
      for (const size_t index : plan_opaque(restoration, reader, managed)) {
        require_same_owner(restoration, managed, index);
      }
      continue;
    }
    std::vector<bool> loaded(steps.size());
    for (const auto& entry : members_of(saved.at("steps"))) {
      const std::optional<size_t> index = core.inventory->look_up(entry.first);
      if (!index) continue;
      require_same_owner(restoration, managed, *index);
      require_moments(restoration, reader, managed, core.shards->parameters()[*index]);
      steps[*index] = restoration.count(saved["steps"], entry.first.c_str());
      loaded[*index] = true;
    }
    for (size_t index = 0; index < held.size(); ++index) {
      if (managed.state().holds(index)) held[index] = true;
    }
    restoration.later([&state = managed.fused_state(), loaded] {
      for (size_t index = 0; index < loaded.size(); ++index) state.set_held(index, loaded[index]);
    });
  }
  for (const auto& entry : members_of(reader.manifest().at("optimizers"))) {
    if (core.optimizers->all().empty() ||
        std::ranges::count(core.optimizers->all(), entry.first, &Managed::name) > 0)
      continue;
    restoration.log_later(LogLevel::warning,
                          "the checkpoint's optimizer " + files::excerpt(entry.first) +
                              " is not in this engine, so its state is not loaded");
  }
  for (zero::Parameter& parameter : core.shards->parameters()) {
    plan_fused_state(restoration, reader, parameter, steps[parameter.index], held[parameter.index]);
  }
  restoration.later([&core] {
    for (Managed& managed : core.optimizers->all()) managed.state().show();
  });
}

}  // namespace tessera::checkpoints
