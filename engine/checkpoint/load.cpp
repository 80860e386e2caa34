#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "engine/checkpoint/optimizer_state.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using checkpoints::Catalogue;
using checkpoints::Json;
using checkpoints::Reader;
using checkpoints::Restoration;
using checkpoints::Stored;

/// The saved rank whose buffers and registered states this one takes.
int counterpart(const EngineCore& core, const Reader& reader) {
  return reader.ranks() == core.ranks.size() ? core.ranks.rank() : 0;
}

std::vector<std::string> excluded_from(const Reader& reader) {
  std::vector<std::string> names;
  for (const Json& entry : reader.manifest().at("parameters")) {
    if (entry.value("excluded", false)) names.push_back(entry.at("names").at(0));
  }
  return names;
}

/// Takes over what the saved run froze or thawed after it began, and leaves the rest as it began.
void plan_freezing(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  bool told = false;
  for (const Json& entry : reader.manifest().at("parameters")) {
    const std::optional<size_t> index = core.inventory->look_up(entry.at("names").at(0));
    if (!index) continue;
    const bool trains = entry.value("trains", static_cast<bool>(core.trained_at_first[*index]));
    const ModelTensor& parameter = core.inventory->parameters()[*index];
    const bool now = parameter.tensor.requires_grad();
    if (now != trains && now != core.trained_at_first[*index] && !std::exchange(told, true)) {
      restoration.later([&core, name = parameter.name()] {
        core.log(LogLevel::notice,
                 "loading undoes the freezing or thawing of \"" + name +
                     "\", as the saved run had not done it; to keep it, do it after loading");
      });
    }
    const int64_t thaws_at = entry.value("thaws_at", int64_t{-1});
    restoration.later([=, &core, updated = entry.value("updated", false)] {
      const std::array one{*index};
      core.shards->parameters()[*index].updated = updated;
      core.freezer->unfreeze(one);
      if (thaws_at >= 0) return core.freezer->freeze(one, thaws_at);
      if (!trains) core.freezer->freeze(one, {});
    });
  }
}

void plan_counters(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  const Json& saved = reader.manifest().at("counters");
  const Counters counters{saved.at("global_steps"),     saved.at("global_samples"),
                          saved.at("micro_steps"),      saved.at("skipped_steps"),
                          saved.at("skipped_in_a_row"), saved.at("last_applied")};
  restoration.later([&core, counters] {
    core.counters = counters;
    core.freezer->thaw(counters.applied());
  });
  const Json& scale = reader.manifest().at("loss_scale");
  if (scale.at("dynamic") && core.settings().precision.loss_scale.dynamic) {
    const LossScaler::State state{scale.at("scale"), scale.at("credit"), scale.at("clean_updates")};
    restoration.later([&core, state] { core.scaler->state = state; });
  }
  // Batch sizes come from the config, unless the saved run had changed them.
  const Json& batch = reader.manifest().at("batch");
  const config::BatchSettings& configured = core.settings().batch;
  const bool changed = batch.at("changed");
  const bool same_micro = changed && reader.ranks() == core.ranks.size();
  const int64_t micro = same_micro ? batch.at("micro").get<int64_t>() : configured.micro;
  const int64_t global = changed ? batch.at("global").get<int64_t>() : configured.global;
  std::optional<bool> forced;
  if (batch.contains("forced_boundary")) forced = batch["forced_boundary"].get<bool>();
  restoration.later([&core, micro, global, forced] {
    core.window->force_boundary(forced);
    if (micro <= 0 || global % (micro * core.ranks.size()) != 0) {
      return core.log(LogLevel::warning,
                      c10::str("the saved run had changed its batch size to ", global,
                               ", which does not fit these ranks; the config's holds"));
    }
    core.window->set_micro_batch_size(micro);
    core.window->set_batch_size(global);
    core.publish_batch();
  });
}

void plan_window(Restoration& restoration, const Reader& reader) {
  if (!reader.manifest().contains("window")) return;
  EngineCore& core = restoration.core();
  const Json& manifest = reader.manifest();
  const Json& batch = manifest.at("batch");
  if (reader.ranks() != core.ranks.size() ||
      (!batch.at("changed") && batch.at("accumulation") != core.settings().batch.accumulation)) {
    restoration.refuse(c10::str("was saved inside an accumulation window of ",
                                batch.at("accumulation").get<int64_t>(), " micro-batches on ",
                                reader.ranks(), " ranks"),
                       "resume with the same until the next update, and save again; or set "
                       "load_optimizer_states to false, which drops that window");
  }
  const Json& saved = manifest["window"];
  const Json& own = manifest.at("ranks").at(core.ranks.rank()).at("window");
  const bool rescales =
      manifest.at("loss_scale").at("dynamic") != core.settings().precision.loss_scale.dynamic ||
      !core.settings().precision.loss_scale.dynamic;
  // The gradients carry the saved loss scale.
  const double rescale =
      rescales ? manifest["loss_scale"].at("scale").get<double>() / core.scaler->state.scale : 1;
  const Window::Progress progress{.started = true,
                                  .closing = saved.at("closing"),
                                  .awaits_step = saved.at("awaits_step"),
                                  .counted = own.at("counted"),
                                  .micro_steps = saved.at("micro_steps"),
                                  .total = saved.at("total"),
                                  .unit = saved.at("unit")};
  std::vector<bool> used(core.shards->parameters().size());
  for (zero::Unit& unit : core.shards->units()) {
    const auto gradient_of = [&](const zero::Parameter* each) {
      return reader.find(checkpoints::kGradients + each->name);
    };
    if (std::ranges::none_of(unit.parameters, gradient_of)) continue;
    for (const zero::Parameter* parameter : unit.parameters) {
      used[parameter->index] = gradient_of(parameter) != nullptr;
      restoration.stream(*parameter, gradient_of(parameter),
                         [&unit, rescale](offload::Range part, const at::Tensor& values) {
                           const at::Tensor scaled = values.to(at::kFloat) / rescale;
                           unit.gradients().write(part, scaled.to(unit.gradients().dtype()));
                         });
    }
  }
  restoration.later([&core, progress, used, contributed = own.at("contributed").get<bool>()] {
    core.window->progress = progress;
    core.reducer->resume(used);
    core.contributed = contributed;
    core.holds = !core.shards->plan().shards_gradients() && core.ranks.size() > 1;
  });
}

/// Ranks that the saved run did not have keep their generators.
void plan_generators(Restoration& restoration, const Reader& reader) {
  const EngineCore& core = restoration.core();
  for (const at::Device device : core.random_devices()) {
    const Stored* stored = reader.find(
        c10::str(checkpoints::rank_prefix(core.ranks.rank()), "random/", device.type()));
    if (stored == nullptr) continue;
    restoration.later([device, state = checkpoints::read_whole(*stored)] {
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    });
  }
}

void plan_registered(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  const auto warn = [&](const std::string& text) {
    restoration.later([&core, text] { core.log(LogLevel::warning, text); });
  };
  const Json& states = reader.manifest().at("ranks").at(counterpart(core, reader)).at("states");
  for (const auto& [name, keys] : states.items()) {
    if (!core.statefuls.contains(name)) {
      warn("the checkpoint's state " + files::excerpt(name) +
           " is not loaded; call register_state before loading");
      continue;
    }
    StateDict state;
    for (const Json& key : keys)
      state.insert(key.at(0).get<std::string>(), checkpoints::read_whole(reader.at(key.at(1))));
    restoration.later([&stateful = core.statefuls[name], state] { stateful.load(state); });
  }
  for (const auto& entry : core.statefuls) {
    if (!states.contains(entry.first))
      warn("the checkpoint has no state \"" + entry.first + "\", which stays as it is");
  }
  std::set<std::string> averages = reader.manifest().at("averages");
  for (const auto& [name, held] : core.averages) {
    const std::shared_ptr<Averages> arrays = held.lock();
    if (!arrays) continue;
    if (averages.erase(name) == 0)
      warn("the checkpoint has no Ema \"" + name + "\"; construct it after loading");
    for (const zero::Parameter& parameter : core.shards->parameters()) {
      const Stored* stored = reader.find(checkpoints::ema_prefix(name) + parameter.name);
      if (stored == nullptr) continue;
      restoration.stream_into(
          parameter, stored,
          [ arrays, unit = parameter.unit ]() -> auto& { return arrays->at(unit); });
    }
  }
  for (const std::string& name : averages) {
    warn("the checkpoint's Ema " + files::excerpt(name) +
         " is not loaded; construct it before loading");
  }
}

LoadReport plan_load(Restoration& restoration, const Reader& reader, const LoadOptions& options) {
  EngineCore& core = restoration.core();
  core.optimizers->rescan();
  restoration.later([&core] { core.drop_gradients(); });
  if (!options.load_module_only) plan_freezing(restoration, reader);
  LoadReport report =
      restoration.match_model(reader.model(counterpart(core, reader)), excluded_from(reader),
                              options.load_module_strict ? "load_module_strict" : nullptr);
  report.client_state =
      Config::from_string(reader.manifest().at("client_state").get<std::string>());
  if (options.load_module_only) return report;
  plan_counters(restoration, reader);
  if (options.load_lr_scheduler_states) plan_schedules(restoration, reader);
  if (options.load_optimizer_states) {
    plan_optimizer_states(restoration, reader);
    plan_window(restoration, reader);
  }
  plan_registered(restoration, reader);
  plan_generators(restoration, reader);
  return report;
}

Catalogue renamed(const Catalogue& catalogue, const WeightOptions& options) {
  Catalogue result;
  for (const auto& [name, stored] : catalogue) {
    const auto rule = std::ranges::find_if(
        options.prefixes, [&own = name](const auto& each) { return own.starts_with(each.first); });
    const std::string target =
        rule == options.prefixes.end() ? name : rule->second + name.substr(rule->first.size());
    if (result.emplace(target, stored).second) continue;
    throw UsageError("Engine::load_weights: the prefixes give two tensors the name " +
                     files::excerpt(target) + "; map them apart");
  }
  return result;
}

}  // namespace

std::optional<LoadReport> Engine::load_checkpoint(const std::filesystem::path& folder,
                                                  const LoadOptions& options) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::load_checkpoint");
  // A whole checkpoint repairs an engine that a failed step or load has left half changed.
  const bool repairs = !options.load_module_only && options.load_optimizer_states;
  const std::string damage = repairs ? std::exchange(engine.broken, "") : "";
  std::optional<LoadReport> report;
  const auto unless_loaded = c10::make_scope_exit([&] {
    if (!report && engine.broken.empty()) engine.broken = damage;
  });
  engine.call_on_shards("load_checkpoint", [&] {
    engine.finish_saving();
    std::optional<std::filesystem::path> path = folder / options.tag;
    if (options.tag.empty()) {
      path = checkpoints::find_checkpoint(folder);
    } else {
      checkpoints::check_tag(options.tag);
      checkpoints::require_inside(folder, *path);
    }
    std::optional<Reader> reader;
    if (path) reader.emplace(*path);
    engine.sequencer().meet(reader ? c10::str("the checkpoint ", reader->manifest().at("checksum"),
                                              " with the options ", options.load_module_only,
                                              options.load_optimizer_states,
                                              options.load_lr_scheduler_states)
                                   : "a folder without checkpoints");
    if (!reader)
      return engine.log(LogLevel::warning, folder.string() + " has no checkpoint to load");
    reader->guarded([&] {
      Restoration restoration(engine, *path);
      LoadReport planned = plan_load(restoration, *reader, options);
      restoration.carry_out();
      report = std::move(planned);
    });
  });
  if (report && !options.load_module_only) engine.reporter.after_load();
  return report;
}

LoadReport Engine::load_weights(const std::filesystem::path& path, const WeightOptions& options) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::load_weights");
  LoadReport report;
  engine.call_on_shards("load_weights", [&] {
    engine.finish_saving();
    const std::optional<std::filesystem::path> checkpoint = checkpoints::find_checkpoint(path);
    const Catalogue catalogue =
        checkpoint ? Reader(*checkpoint).model(0) : checkpoints::catalogue_of_files(path);
    Restoration restoration(engine, checkpoint.value_or(path));
    report = restoration.match_model(renamed(catalogue, options), {},
                                     options.strict ? "strict" : nullptr);
    restoration.carry_out();
  });
  return report;
}

}  // namespace tessera
