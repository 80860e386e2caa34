#include <malloc.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <utility>

#include "engine/agreement.h"
#include "engine/buffers.h"
#include "engine/core.h"
#include "engine/devices.h"
#include "engine/memory_check.h"
#include "engine/modules/recipes.h"
#include "engine/planning.h"
#include "engine/trial.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera {
namespace {

config::ModelSize size_of(const Inventory& inventory, std::span<const Outlook> outlooks) {
  config::ModelSize size;
  for (size_t i = 0; i < outlooks.size(); ++i) {
    const int64_t numel = inventory.parameters()[i].tensor.numel();
    size.parameters += numel;
    if (!outlooks[i].trains) continue;
    size.trained += numel;
    size.state_elements += numel * outlooks[i].state_arrays;
  }
  return size;
}

/// What the model's own copy of its parameters gives back to the host.
int64_t host_bytes_of(const Inventory& inventory) {
  int64_t bytes = 0;
  for (const ModelTensor& each : inventory.parameters()) {
    if (!each.tensor.is_cpu() || deferred::is_deferred(each.tensor)) continue;
    bytes += static_cast<int64_t>(each.tensor.nbytes());
  }
  return bytes;
}

void open_store(EngineCore& core, const zero::Plan& plan, const EngineOptions& options) {
  offload::StoreOptions store = store_options(core.settings(), plan);
  store.threads = options.threads > 0
                      ? options.threads
                      : std::max(1, offload::usable_cores() / core.ranks.sharers_of_cores());
  store.log = core.log;
  if (!core.settings().trace_path.empty() && !in_trial()) {
    Trace& trace =
        core.trace.emplace(core.settings().trace_path, core.ranks.rank(), core.ranks.size());
    store.spans = [&trace](const offload::Span& span) { trace.add(span); };
  }
  if (plan.device.is_cpu() && core.settings().recycle_memory) {
    core.recycler = std::make_unique<offload::Recycler>();
  }
  core.store.emplace(std::move(store));
  core.store->ledger().count(MemoryKind::buffers, MemoryTier::host,
                             core.ranks.mesh().buffer_bytes());
}

/// Reads and checks all that it can without changing the model.
std::vector<optim::Recipe> examine(EngineCore& core, const Config& config,
                                   const EngineOptions& options, at::Device device) {
  core.resolved = config::resolve(core.reporter.begin(config),
                                  optim::resolve_options(options, core.ranks.size()));
  for (const config::Remark& remark : core.resolved.remarks) core.log(remark.level, remark.text);
  compare_configs(core);
  const Inventory& inventory = core.inventory.emplace(core.model, options.modules);
  for (const ModelTensor& parameter : inventory.parameters()) {
    if (!zero::GradientHooks::is_hooked(parameter.tensor)) continue;
    throw UsageError("\"" + parameter.name() +
                     "\" already belongs to an engine; destroy that one first, or give one engine "
                     "several optimizers");
  }
  std::vector<optim::Recipe> recipes =
      optim::write_recipes(core.settings(), options, inventory, core.log);
  compare_setups(core, recipes, device);
  for (optim::Recipe& recipe : recipes) compare_once_built(core, recipe);
  core.reporter.open(options.monitors);
  return recipes;
}

/// What a refused `initialize` must put back, so that a corrected one starts from the same.
class Undo {
 public:
  void remember(const Inventory& inventory, std::span<const optim::Recipe> recipes) {
    for (const ModelTensor& each : inventory.parameters()) {
      flags_.emplace_back(each.tensor, each.tensor.requires_grad());
    }
    for (const optim::Recipe& recipe : recipes) {
      if (recipe.optimizer_origin != optim::Origin::object) continue;
      const auto& object = std::get<std::shared_ptr<optim::Optimizer>>(recipe.optimizer);
      groups_.emplace_back(object, object->param_groups());
    }
  }

  void restore() {
    for (const auto& [tensor, trains] : flags_) tensor.set_requires_grad(trains);
    for (auto& [object, groups] : groups_) object->param_groups() = std::move(groups);
  }

 private:
  std::vector<std::pair<at::Tensor, bool>> flags_;
  std::vector<std::pair<std::shared_ptr<optim::Optimizer>, std::vector<optim::OptimizerParamGroup>>>
      groups_;
};

/// `sink` is called where nothing may throw: among collectives, and while a pass unwinds.
WeightSink weight_observer(EngineCore& core, const WeightSink& sink) {
  return [&core, sink, warned = false](const WeightEvent& event) mutable {
    const auto warn = [&](const char* cause) {
      if (std::exchange(warned, true)) return;
      core.log(LogLevel::warning, c10::str("on_weights has thrown, and training goes on: ", cause));
    };
    if (core.trace) core.trace->add(event);
    try {
      if (sink) sink(event);
    } catch (const std::exception& error) {
      warn(error.what());
    } catch (...) {
      warn("it is no std::exception");
    }
  };
}

void assemble(EngineCore& core, const Config& config, const EngineOptions& options, Undo& undo) {
  const at::Device device = claim_device(options.device, core.ranks, core.log);
  const std::vector<optim::Recipe> recipes = examine(core, config, options, device);
  const config::Settings& settings = core.settings();
  const Inventory& inventory = *core.inventory;
  const FirstValues values(inventory, core.ranks.rank() == 0 ? options.weights : "", core.log);

  for (const optim::Recipe& recipe : recipes) warn_of_private_copies(core, recipe);
  undo.remember(inventory, recipes);
  core.freezer.emplace(inventory);
  for (const config::FreezeRule& rule : settings.freeze) {
    const auto warn = [&](const std::string& miss) {
      core.log(LogLevel::warning, "tessera.freeze: " + miss);
    };
    core.freezer->freeze(inventory.select(rule.match, warn), rule.until_update);
  }
  core.freezer->thaw(0);
  for (const ModelTensor& each : inventory.parameters()) {
    core.trained_at_first.push_back(each.tensor.requires_grad());
  }

  const std::vector<Outlook> outlooks = first_outlooks(inventory, recipes);
  core.reporter.note_plan(size_of(inventory, outlooks), device, host_bytes_of(inventory));
  std::vector<bool> trains(outlooks.size());
  for (size_t i = 0; i < trains.size(); ++i) trains[i] = outlooks[i].trains;
  const std::vector<zero::ParameterSpec> specs = specify(settings, inventory, trains, core.log);
  const zero::Plan plan = make_plan(settings, device, core.ranks.mesh(), specs, core.log);
  const std::vector<zero::PlannedUnit> units =
      zero::plan_units(specs, plan, core.ranks.rank(), core.ranks.size());
  open_store(core, plan, options);
  check_memory(settings, plan, core.store->options(), units, outlooks, core.ranks.local_size(),
               host_bytes_of(inventory));

  core.sequencer().lockstep("the channel",
                            [&] { core.shards.emplace(core.ranks, plan, *core.store); });
  std::optional<at::ScalarType> buffer_dtype;
  if (settings.precision.buffers) buffer_dtype = scalar_type(*settings.precision.buffers);
  place_buffers(inventory, values, core.ranks, device, buffer_dtype);
  for (const ModelTensor& each : inventory.buffers())
    core.buffer_options.push_back(each.tensor.options());
  core.shards->fill(specs, units, [&](const zero::Parameter& parameter) {
    return values.of(inventory.parameters()[parameter.index]);
  });
  core.gatherer.emplace(*core.shards, weight_observer(core, options.on_weights));
  zero::Reducer& reducer = core.reducer.emplace(*core.shards);
  core.sequencer().meet("the optimizers");
  core.filled = true;

  optim::Optimizers& optimizers =
      core.optimizers.emplace(recipes, inventory, *core.shards, core.log);
  optimizers.compare(core.sequencer().meet("the hyperparameters", optimizers.ballot()));
  malloc_trim(0);  // The model's first copy may lie in the heap, which would keep it.
  check_memory(settings, plan, core.store->options(), units,
               last_outlooks(*core.shards, optimizers, *core.freezer), core.ranks.local_size(), 0);
  core.hooks.emplace(
      core.shards->parameters(),
      [&optimizers](const zero::Parameter& each) {
        return optimizers.seat(each.index).has_value();
      },
      [&reducer, &optimizers](const zero::Parameter& each, const at::Tensor& gradient) {
        if (gradient.is_sparse()) optimizers.require_fused(each.index);
        reducer.take(each, gradient);
      });
  core.window.emplace(settings.batch, core.ranks.size());
  core.scaler.emplace(settings.precision.loss_scale);
}

std::string ownership_line(EngineCore& core) {
  std::vector<std::string> parts;
  for (const optim::Managed& each : core.optimizers->all()) parts.push_back(each.description());
  return parts.empty() ? "optimizer: none, so forward only" : c10::Join(". ", parts);
}

}  // namespace

Engine Engine::initialize(const ModulePtr& model, const Config& config,
                          const EngineOptions& options) {
  auto core = zero::make_for_this_process<EngineCore>(
      options.world ? *options.world : World::from_environment(), model, options.log);
  core->modules = options.modules;
  const bool defers = model && std::ranges::any_of(model->parameters(), deferred::is_deferred);
  const zero::Call call{.name = "Engine::initialize", .ballot = defers ? "deferred" : ""};
  bool built_whole = true;  // On every rank, since all must hand the model back or none.
  Undo undo;
  try {
    core->sequencer().call(call, [&](const zero::Ballots& ballots) {
      core->number = core->ranks.next_engine_number();
      built_whole = std::ranges::count(ballots, "deferred") == 0;
      assemble(*core, config, options, undo);
    });
  } catch (...) {
    undo.restore();
    // A refused optimizer should not cost the user the model. A deferred one may not fit whole.
    try {
      if (core->filled && built_whole) core->hand_back();
    } catch (const PeerError&) {
      // The first failure is the one to throw.
    }
    throw;
  }
  for (optim::Managed& each : core->optimizers->all()) each.take_over();
  core->log(LogLevel::info, ownership_line(*core));
  return Engine(std::move(core));
}

}  // namespace tessera
