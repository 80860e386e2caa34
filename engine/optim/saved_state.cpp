// The optimizers' state, into a checkpoint and out of it.

#include <algorithm>

#include "engine/optim/saved_opaque_state.h"
#include "engine/optim/saved_schedules.h"

namespace tessera::optim {

using checkpoints::from_double;
using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::members_of;
using checkpoints::Reader;
using checkpoints::SavePlan;
using checkpoints::slot_prefix;
using checkpoints::Stored;
using checkpoints::to_double;

namespace {

/// State that another optimizer made would be lost, or misread.
void require_same_owner(const LoadPlan& plan, Optimizers& optimizers,
                        const EngineOptimizer& engine_optimizer, size_t parameter) {
  const std::optional<GroupIndex>& place = optimizers.group_of(parameter);
  if (!place || &optimizers.all()[place->optimizer] == &engine_optimizer) return;
  plan.refuse("has \"" + optimizers.model().parameters()[parameter].name() + "\" in " +
                  title(engine_optimizer.name()) + ", and the engine in another",
              "give it to the same, or set load_optimizer_states to false");
}

/// Moments that start from zero under a late step's bias correction would make far too long a step.
void require_moments(const LoadPlan& plan, Optimizers& optimizers, const Reader& reader,
                     const EngineOptimizer& engine_optimizer, const zero::Parameter& parameter) {
  const std::string algorithm = engine_optimizer.algorithm();
  // SGD saves none while its momentum is 0.
  const int slots = algorithm == "Adam" ? 2 : algorithm == "SGD" ? 0 : 1;
  for (int slot = 0; slot < slots; ++slot) {
    if (reader.find(slot_prefix(slot), optimizers.model().parameters()[parameter.index].names) !=
        nullptr)
      continue;
    plan.refuse_manifest("lacks the optimizer state of \"" + parameter.name + "\"");
  }
}

/// `steps` is unset where the checkpoint has no state, and `held` says whether the engine has.
void plan_fused_state(LoadPlan& plan, Optimizers& optimizers, const Reader& reader,
                      zero::Parameter& parameter, std::optional<int64_t> steps, bool held) {
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const Stored* stored =
        steps
            ? reader.find(slot_prefix(slot), optimizers.model().parameters()[parameter.index].names)
            : nullptr;
    if (stored == nullptr && (!held || !parameter.unit->has_state(slot))) continue;
    plan.stream(parameter, stored,
                [unit = parameter.unit, slot](zero::Range part, const at::Tensor& values) {
                  unit->state(slot).write(part, values);
                });
  }
  plan.later([&parameter, steps] { parameter.steps = steps.value_or(0); });
}

void save_optimizers(SavePlan& plan, Optimizers& optimizers) {
  optimizers.take_in_edits();
  Json& all = plan.common["optimizers"] = Json::object();
  for (size_t optimizer = 0; optimizer < optimizers.all().size(); ++optimizer) {
    EngineOptimizer& engine_optimizer = optimizers.all()[optimizer];
    Json& entry = all[engine_optimizer.name()] = describe_schedule(optimizers, optimizer);
    entry["algorithm"] = engine_optimizer.algorithm();
    entry["norm"] = from_double(engine_optimizer.norm);
    entry["steps"] = Json::object();
    if (engine_optimizer.opaque() != nullptr) save_opaque(plan, optimizers, engine_optimizer);
  }
  for (const zero::Parameter& parameter : optimizers.shards().parameters()) {
    const std::optional<GroupIndex>& place = optimizers.group_of(parameter.index);
    if (!place) continue;
    EngineOptimizer& engine_optimizer = optimizers.all()[place->optimizer];
    if (engine_optimizer.opaque() != nullptr || !engine_optimizer.state().holds(parameter.index))
      continue;
    all[engine_optimizer.name()]["steps"][parameter.name] = parameter.steps;
    for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
      if (!kernels::state_spec(engine_optimizer.rule(place->group)).uses(slot)) continue;
      plan.add_state(slot_prefix(slot) + parameter.name, parameter, parameter.unit->state(slot));
    }
  }
}

/// After `plan_schedules`, which may bring parameters into an optimizer.
void plan_optimizer_states(LoadPlan& plan, Optimizers& optimizers, const Reader& reader) {
  std::vector<std::optional<int64_t>> steps(optimizers.shards().parameters().size());
  std::vector<bool> held(steps.size());
  for (EngineOptimizer& engine_optimizer : optimizers.all()) {
    const Json& saved = saved_entry(plan, reader, engine_optimizer, "load_optimizer_states");
    if (saved.at("algorithm") != engine_optimizer.algorithm()) {
      plan.refuse(
          c10::str("has the state of ", files::excerpt(saved["algorithm"].get<std::string>()),
                   " where ", title(engine_optimizer.name()), " is ", engine_optimizer.algorithm()),
          "set load_optimizer_states to false to load the rest");
    }
    plan.later(
        [&engine_optimizer, norm = to_double(saved.at("norm"))] { engine_optimizer.norm = norm; });
    if (engine_optimizer.opaque() != nullptr) {
      for (const size_t index : plan_opaque(plan, optimizers, reader, engine_optimizer)) {
        require_same_owner(plan, optimizers, engine_optimizer, index);
      }
      continue;
    }
    std::vector<bool> loaded(steps.size());
    for (const auto& entry : members_of(saved.at("steps"))) {
      const std::optional<size_t> index = optimizers.model().look_up(entry.first);
      if (!index) continue;
      require_same_owner(plan, optimizers, engine_optimizer, *index);
      require_moments(plan, optimizers, reader, engine_optimizer,
                      optimizers.shards().parameters()[*index]);
      steps[*index] = plan.count(saved["steps"], entry.first.c_str());
      loaded[*index] = true;
    }
    for (size_t index = 0; index < held.size(); ++index) {
      if (engine_optimizer.state().holds(index)) held[index] = true;
    }
    plan.later([&state = engine_optimizer.fused_state(), loaded] {
      for (size_t index = 0; index < loaded.size(); ++index) state.set_held(index, loaded[index]);
    });
  }
  for (const auto& entry : members_of(reader.manifest().at("optimizers"))) {
    if (optimizers.all().empty() ||
        std::ranges::count(optimizers.all(), entry.first, &EngineOptimizer::name) > 0)
      continue;
    plan.log_later(LogLevel::warning, "the checkpoint's optimizer " + files::excerpt(entry.first) +
                                          " is not in this engine, so its state is not loaded");
  }
  for (zero::Parameter& parameter : optimizers.shards().parameters()) {
    plan_fused_state(plan, optimizers, reader, parameter, steps[parameter.index],
                     held[parameter.index]);
  }
  plan.later([&optimizers] {
    for (EngineOptimizer& engine_optimizer : optimizers.all()) engine_optimizer.state().show();
  });
}

}  // namespace

void Optimizers::save(SavePlan& plan, const SaveOptions& /*options*/) {
  rescan();
  save_optimizers(plan, *this);
}

void Optimizers::plan_load(LoadPlan& plan, const Reader& reader, const LoadOptions& options) {
  rescan();
  if (options.load_module_only) return;
  if (options.load_lr_scheduler_states) plan_schedules(plan, *this, reader, plan.report.missing);
  if (options.load_optimizer_states) plan_optimizer_states(plan, *this, reader);
}

}  // namespace tessera::optim
