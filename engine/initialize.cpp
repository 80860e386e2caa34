#include <malloc.h>

#include <algorithm>
#include <utility>

#include "engine/buffers.h"
#include "engine/core.h"
#include "engine/memory_check.h"
#include "engine/modules/recipes.h"
#include "engine/planning.h"
#include "offload/host/limits.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera {
namespace {

void compare_configs(EngineCore& core) {
  const zero::Ballots texts = core.sequencer().meet("the config", core.resolved.config.to_json());
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    if (texts[rank] == texts[0]) continue;
    std::vector<std::string> differences =
        config::differences(Config::from_string(texts[0]), Config::from_string(texts[rank]));
    std::erase_if(differences, [](const std::string& line) {
      return fits("*nvme_path*", line) || fits("tessera.trace*", line);
    });
    if (differences.empty()) continue;
    throw PeerError(c10::str("ranks 0 and ", rank, " have different configs; give them the same: ",
                             c10::Join("; ", differences)));
  }
}

void compare_setups(EngineCore& core, std::span<const optim::Recipe> recipes, at::Device device) {
  std::vector<std::string> lines = core.inventory->describe();
  lines.push_back(c10::str("the device ", device.type()));
  for (const optim::Recipe& recipe : recipes) {
    lines.push_back(c10::str(optim::title(recipe.name()), " (", describe(recipe.optimizer_origin),
                             ", scheduler ", describe(recipe.scheduler_origin), ", clipping ",
                             recipe.settings.gradient_clipping,
                             recipe.settings.maximize ? ", maximizing)" : ")"));
    for (const size_t index : recipe.members) {
      lines.push_back(core.inventory->parameters()[index].name() + " in " +
                      optim::title(recipe.name()));
    }
  }
  lines.emplace_back("nothing more");
  const zero::Ballots ballots = core.sequencer().meet("the model", zero::pack(lines));
  std::vector<std::string> first;
  zero::unpack(ballots[0], first);
  for (size_t rank = 1; rank < ballots.size(); ++rank) {
    zero::unpack(ballots[rank], lines);
    const auto [ours, theirs] = std::ranges::mismatch(first, lines);
    if (ours == first.end()) continue;
    throw PeerError(c10::str("rank 0 has ", *ours, " where rank ", rank, " has ", *theirs,
                             "; build the same model and pass the same options on every rank"));
  }
}

int state_arrays_of(const kernels::Rule& rule) {
  int arrays = 0;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (kernels::state_name(rule, slot) != nullptr) ++arrays;
  }
  return arrays;
}

/// What is certain before the optimizers exist. They are counted once they do.
std::vector<Outlook> first_outlooks(const EngineCore& core,
                                    std::span<const optim::Recipe> recipes) {
  std::vector<Outlook> outlooks(core.inventory->parameters().size());
  for (const optim::Recipe& recipe : recipes) {
    const auto& configured = recipe.settings.optimizer;
    const auto* rule = configured ? std::get_if<kernels::Rule>(&configured->algorithm) : nullptr;
    for (const size_t index : recipe.members) {
      outlooks[index].trains = core.inventory->parameters()[index].tensor.requires_grad();
      outlooks[index].state_arrays = rule != nullptr ? state_arrays_of(*rule) : 0;
    }
  }
  return outlooks;
}

std::vector<Outlook> last_outlooks(EngineCore& core) {
  std::vector<Outlook> outlooks;
  for (const zero::Parameter& parameter : core.shards->parameters()) {
    Outlook& outlook = outlooks.emplace_back(Outlook{.needs_weights = false});
    const std::optional<optim::Seat>& seat = core.optimizers->seat(parameter.index);
    if (!seat) continue;
    optim::Managed& managed = core.optimizers->all()[seat->optimizer];
    outlook.trains = parameter.tensor.requires_grad();
    outlook.opaque = managed.opaque() != nullptr;
    outlook.state_arrays = outlook.opaque ? 1 : state_arrays_of(managed.rule(seat->group));
  }
  return outlooks;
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
                      : std::max(1, offload::usable_cores() / core.ranks.local_size());
  store.log = core.log;
  if (!core.settings().trace_path.empty()) {
    Trace& trace =
        core.trace.emplace(core.settings().trace_path, core.ranks.rank(), core.ranks.size());
    store.spans = [&trace](const offload::Span& span) { trace.add(span); };
  }
  core.store.emplace(std::move(store));
}

/// Reads and checks all that it can without changing the model.
std::vector<optim::Recipe> examine(EngineCore& core, const Config& config,
                                   const EngineOptions& options, at::Device device) {
  core.resolved = config::resolve(config, optim::resolve_options(options, core.ranks.size()));
  for (const config::Remark& remark : core.resolved.remarks) core.log(remark.level, remark.text);
  compare_configs(core);
  const Inventory& inventory = core.inventory.emplace(core.model, options.modules);
  for (const ModelTensor& parameter : inventory.parameters()) {
    if (!zero::GradientHooks::is_hooked(parameter.tensor)) continue;
    throw UsageError("\"" + parameter.name() +
                     "\" already belongs to an engine; destroy that one " +
                     "first, or give one engine several optimizers");
  }
  std::vector<optim::Recipe> recipes =
      optim::write_recipes(core.settings(), options, inventory, core.log);
  compare_setups(core, recipes, device);
  return recipes;
}

void assemble(EngineCore& core, const Config& config, const EngineOptions& options) {
  const at::Device device = choose_device(options.device, core.ranks.local_rank());
  const std::vector<optim::Recipe> recipes = examine(core, config, options, device);
  const config::Settings& settings = core.settings();
  const Inventory& inventory = *core.inventory;
  const FirstValues values(inventory, core.ranks.rank() == 0 ? options.weights : "", core.log);

  core.freezer.emplace(inventory);
  for (const config::FreezeRule& rule : settings.freeze) {
    const auto warn = [&](const std::string& miss) {
      core.log(LogLevel::warning, "tessera.freeze: " + miss);
    };
    core.freezer->freeze(inventory.select(rule.match, warn), rule.until_update);
  }
  core.freezer->thaw(0);

  const std::vector<Outlook> outlooks = first_outlooks(core, recipes);
  std::vector<bool> trains(outlooks.size());
  for (size_t i = 0; i < trains.size(); ++i) trains[i] = outlooks[i].trains;
  const std::vector<zero::ParameterSpec> specs = specify(settings, inventory, trains, core.log);
  const zero::Plan plan = make_plan(settings, device, specs, core.log);
  const std::vector<zero::PlannedUnit> units =
      zero::plan_units(specs, plan, core.ranks.rank(), core.ranks.size());
  open_store(core, plan, options);
  check_memory(settings.zero, plan, core.store->options(), units, outlooks, core.ranks.local_size(),
               host_bytes_of(inventory));

  core.sequencer().lockstep("the channel",
                            [&] { core.shards.emplace(core.ranks, plan, *core.store); });
  std::optional<at::ScalarType> buffer_dtype;
  if (settings.precision.buffers) buffer_dtype = scalar_type(*settings.precision.buffers);
  place_buffers(inventory, values, core.ranks, device, buffer_dtype);
  core.shards->fill(specs, units, [&](const zero::Parameter& parameter) {
    return values.of(inventory.parameters()[parameter.index]);
  });
  core.gatherer.emplace(*core.shards, [&core, sink = options.on_weights](const WeightEvent& event) {
    if (core.trace) core.trace->add(event);
    if (sink) sink(event);
  });
  zero::Reducer& reducer = core.reducer.emplace(*core.shards);
  core.sequencer().meet("the optimizers");
  core.filled = true;

  optim::Optimizers& optimizers =
      core.optimizers.emplace(recipes, inventory, *core.shards, core.log);
  optimizers.compare(core.sequencer().meet("the hyperparameters", optimizers.ballot()));
  malloc_trim(0);  // The model's first copy may lie in the heap, which would keep it.
  check_memory(settings.zero, plan, core.store->options(), units, last_outlooks(core),
               core.ranks.local_size(), 0);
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
  auto core = std::make_shared<EngineCore>(
      options.world ? *options.world : World::from_environment(), model, options.log);
  core->modules = options.modules;
  bool built_whole = true;
  try {
    core->sequencer().call({.name = "Engine::initialize"}, [&](const zero::Ballots& /*ballots*/) {
      core->number = core->ranks.next_engine_number();
      const auto parameters = model ? model->parameters() : std::vector<at::Tensor>();
      built_whole = std::ranges::none_of(parameters, deferred::is_deferred);
      assemble(*core, config, options);
    });
  } catch (...) {
    // A refused optimizer should not cost the user the model. A deferred one may not fit whole.
    try {
      if (core->filled && built_whole) core->hand_back();
    } catch (const PeerError&) {
      // The first failure is the one to throw.
    }
    throw;
  }
  core->log(LogLevel::info, ownership_line(*core));
  return Engine(std::move(core));
}

}  // namespace tessera
