#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <climits>
#include <set>

#include "engine/checkpoint/buffer_state.h"
#include "engine/checkpoint/claims.h"
#include "engine/checkpoint/optimizer_state.h"
#include "engine/checkpoint/schedule_state.h"
#include "engine/checkpoint/shared_folder.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera {
namespace {

using checkpoints::Catalogue;
using checkpoints::elements_of;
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
    int64_t thaws_at =
        entry.contains("thaws_at") ? restoration.count(entry, "thaws_at", 0, INT64_MAX) : -1;
    const auto pending = core.freezer->thaws().find(*index);
    const bool awaits_thaw = pending != core.freezer->thaws().end();
    // The saved run trained it, and this one's config freezes it for a while.
    if (awaits_thaw && !trains && !entry.value("frozen", true)) thaws_at = pending->second;
    const ModelTensor& parameter = core.inventory->parameters()[*index];
    const bool now = parameter.tensor.requires_grad();
    const bool undoes = (now != trains && now != core.trained_at_first[*index]) ||
                        (awaits_thaw && !trains && thaws_at < 0);
    if (undoes && !std::exchange(told, true)) {
      restoration.log_later(
          LogLevel::notice,
          "loading undoes the freezing or thawing of \"" + parameter.name() +
              "\", as the saved run had not done it; to keep it, do it after loading");
    }
    if (thaws_at >= 0 || entry.value("master", false)) restoration.keep_exact(*index);
    restoration.later([=, &core, updated = entry.value("updated", false)] {
      const std::array one{*index};
      core.shards->parameters()[*index].updated = updated;
      core.freezer->unfreeze(one);
      if (thaws_at >= 0) return core.freezer->freeze(one, thaws_at);
      if (!trains) core.freezer->freeze(one, {});
    });
  }
}

double saved_scale(const Restoration& restoration, const Reader& reader) {
  const double scale = restoration.amount(reader.manifest().at("loss_scale"), "scale");
  if (scale == 0) restoration.refuse_manifest("has the impossible scale 0");
  return scale;
}

void plan_counters(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  const Json& saved = reader.manifest().at("counters");
  const int64_t steps = restoration.count(saved, "global_steps");
  const Counters counters{
      .global_steps = steps,
      .global_samples = restoration.count(saved, "global_samples"),
      .micro_steps = restoration.count(saved, "micro_steps"),
      .skipped_steps = restoration.count(saved, "skipped_steps", 0, steps),
      .skipped_in_a_row = restoration.count(saved, "skipped_in_a_row", 0, steps),
      .last_applied = saved.at("last_applied")};
  restoration.later([&core, counters] {
    core.counters = counters;
    core.freezer->thaw(counters.applied());
  });
  const Json& scale = reader.manifest().at("loss_scale");
  if (scale.at("dynamic") && core.settings().precision.loss_scale.dynamic) {
    const LossScaler::State state{saved_scale(restoration, reader),
                                  restoration.count(scale, "credit", 0, INT64_MAX),
                                  restoration.count(scale, "clean_updates")};
    restoration.later([&core, state] { core.scaler->state = state; });
  }
}

/// Batch sizes come from the config, unless the saved run had changed them.
void plan_batch(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  const Json& batch = reader.manifest().at("batch");
  config::BatchSettings sizes = core.settings().batch;
  if (batch.at("changed")) {
    const int64_t global = restoration.count(batch, "global", 1);
    const int64_t micro = reader.ranks() == core.ranks.size()
                              ? restoration.count(batch, "micro", 1, INT_MAX)
                              : sizes.micro;
    if (global % (micro * core.ranks.size()) == 0) {
      sizes.micro = micro;
      sizes.global = global;
    } else {
      restoration.log_later(LogLevel::warning,
                            c10::str("the saved run had changed its batch size to ", global,
                                     ", which does not fit these ranks; the config's holds"));
    }
  }
  std::optional<bool> forced;
  if (batch.contains("forced_boundary")) forced = batch["forced_boundary"].get<bool>();
  restoration.later([&core, sizes, forced, closing = batch.value("closing", false)] {
    core.window->force_boundary(forced);
    core.window->set_micro_batch_size(sizes.micro);
    core.window->set_batch_size(sizes.global);
    core.publish_batch();
    if (closing) core.window->close();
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
                                restoration.count(batch, "accumulation"), " micro-batches on ",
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
  const double rescale = rescales ? saved_scale(restoration, reader) / core.scaler->state.scale : 1;
  const Window::Progress progress{.started = true,
                                  .closing = saved.at("closing"),
                                  .awaits_step = saved.at("awaits_step"),
                                  .counted = own.at("counted"),
                                  .micro_steps = restoration.count(saved, "micro_steps"),
                                  .total = restoration.amount(saved, "total"),
                                  .unit = restoration.amount(saved, "unit")};
  if (progress.total > 0 && progress.unit == 0)
    restoration.refuse_manifest("has the impossible unit 0");
  std::vector<bool> used(core.shards->parameters().size());
  for (zero::Unit& unit : core.shards->units()) {
    const auto gradient_of = [&](const zero::Parameter* each) {
      return restoration.find(reader, checkpoints::kGradients, *each);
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
    const at::Tensor state = checkpoints::read_whole(*stored);
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generator.clone().set_state(state);  // Throws if it is no such state.
    restoration.later([generator, state]() mutable {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    });
  }
}

void plan_registered(Restoration& restoration, const Reader& reader) {
  EngineCore& core = restoration.core();
  const auto warn = [&](const std::string& text) {
    restoration.log_later(LogLevel::warning, text);
  };
  const Json& states = reader.manifest().at("ranks").at(counterpart(core, reader)).at("states");
  for (const auto& [name, keys] : checkpoints::members_of(states)) {
    if (!core.statefuls.contains(name)) {
      warn("the checkpoint's state " + files::excerpt(name) +
           " is not loaded; call register_state before loading");
      continue;
    }
    StateDict state;
    for (const Json& key : elements_of(keys))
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
      const Stored* stored = restoration.find(reader, checkpoints::ema_prefix(name), parameter);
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
  restoration.later([&core] { core.drop_gradients(); });
  if (!options.load_module_only) plan_freezing(restoration, reader);
  LoadReport report = restoration.match_model(
      model_to_load(restoration, reader, counterpart(core, reader), options.load_module_strict),
      excluded_from(reader), options.load_module_strict ? "load_module_strict" : nullptr);
  report.client_state = reader.client_state();
  if (options.load_module_only) return report;
  plan_counters(restoration, reader);
  plan_batch(restoration, reader);
  if (options.load_lr_scheduler_states) plan_schedules(restoration, reader, report.missing);
  if (options.load_optimizer_states) {
    plan_optimizer_states(restoration, reader);
    plan_window(restoration, reader);
  }
  plan_registered(restoration, reader);
  plan_generators(restoration, reader);
  return report;
}

/// Whatever planning cannot read or rehearse is the manifest's fault.
LoadReport plan_or_refuse(Restoration& restoration, const Reader& reader,
                          const LoadOptions& options) {
  LoadReport report;
  try {
    reader.guarded([&] { report = plan_load(restoration, reader, options); });
  } catch (const c10::Error& error) {
    restoration.refuse_manifest("has state that LibTorch cannot take: " +
                                files::excerpt(error.what_without_backtrace()));
  }
  return report;
}

/// Nothing only if `folder` has no checkpoint.
std::optional<Reader> open_checkpoint(const std::filesystem::path& folder, const std::string& tag) {
  if (!tag.empty()) return Reader(checkpoints::find_tag(folder, tag));
  if (const auto path = checkpoints::find_checkpoint(folder)) return Reader(*path);
  if (std::error_code ignored; is_regular_file(folder, ignored)) {
    files::refuse_file(folder, "is a file",
                       "name the folder given to save_checkpoint, or give weights to load_weights");
  }
  return {};
}

/// Ranks that share no folder can still load from a copy each. Otherwise they learn now, and not
/// at their first save, that they have nowhere to save.
void check_sharing(EngineCore& core, const std::filesystem::path& folder, const std::string& tag) {
  const std::optional<std::string> why = checkpoints::why_not_shared(core.ranks, folder);
  if (!why) return;
  std::string own;
  try {
    const std::optional<Reader> reader = open_checkpoint(folder, tag);
    if (reader) own = reader->manifest().at("checksum").dump();
  } catch (const FileError&) {
    // The ranks that have no whole copy need the same remedy.
  }
  const zero::Ballots copies = core.sequencer().meet("the copies of a checkpoint", own);
  if (own.empty() || std::ranges::count(copies, own) != std::ssize(copies)) throw FileError(*why);
  core.log(LogLevel::warning, "each rank loads from its own copy, but " + *why);
}

/// Whether it has weights of its own, and is no folder of checkpoints that they were exported to.
/// In one of Hugging Face's, a `latest` is DeepSpeed's.
bool is_model_folder(const std::filesystem::path& path) {
  const auto has = [&](const char* name) { return !checkpoints::is_missing(path / name); };
  const auto holds_weights = [](const std::filesystem::path& file) {
    return (file.extension() == ".safetensors" && !checkpoints::sequence_of(file)) ||
           file.string().ends_with(".safetensors.index.json");
  };
  return std::ranges::any_of(files::entries_of(path), holds_weights) &&
         !has(checkpoints::kManifest) &&
         (!has(checkpoints::kLatest) || checkpoints::written_in(path).empty());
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
    check_sharing(engine, folder, options.tag);
    const std::optional<Reader> reader = open_checkpoint(folder, options.tag);
    engine.sequencer().meet(reader ? c10::str("the checkpoint ", reader->manifest().at("checksum"),
                                              " with the options ", options.load_module_only,
                                              options.load_optimizer_states,
                                              options.load_lr_scheduler_states)
                                   : "a folder without checkpoints");
    if (!reader) {
      return engine.log(LogLevel::warning, folder.string() + " has no checkpoint to load");
    }
    const std::filesystem::path& path = reader->folder();
    engine.optimizers->rescan();
    Restoration restoration(engine, path);
    if (options.tag.empty() && path != folder &&
        checkpoints::is_missing(folder / checkpoints::kLatest)) {
      restoration.log_later(
          LogLevel::notice,
          c10::str(folder.string(), " has no file latest, so its newest checkpoint is loaded: ",
                   path.filename().string()));
    }
    LoadReport planned = plan_or_refuse(restoration, *reader, options);
    restoration.carry_out();
    report = std::move(planned);
    // Rank 0 alone changes the folder and the monitors' files.
    if (options.load_module_only || engine.ranks.rank() != 0) return;
    engine.lineage.resume(checkpoints::inheritance_of(reader->parsed(), path));
    engine.reporter.after_load(reader->parsed().lineage(),
                               checkpoints::is_branch_point(reader->parsed(), path));
  });
  return report;
}

LoadReport Engine::load_weights(const std::filesystem::path& path, const WeightOptions& options) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::load_weights");
  LoadReport report;
  engine.call_on_shards("load_weights", [&] {
    engine.finish_saving();
    const std::optional<std::filesystem::path> checkpoint =
        is_model_folder(path) ? std::nullopt : checkpoints::find_checkpoint(path);
    std::optional<Reader> reader;
    if (checkpoint) reader.emplace(*checkpoint);
    const Catalogue catalogue = reader ? reader->model(0) : checkpoints::catalogue_of_files(path);
    Restoration restoration(engine, checkpoint.value_or(path));
    report = restoration.match_model(renamed(catalogue, options), {},
                                     options.strict ? "strict" : nullptr);
    // Paths may differ, as for a copy on each machine. A running job may replace `latest`
    // meanwhile.
    const zero::Ballots sources = engine.sequencer().meet(
        "the weights to load",
        zero::pack(reader ? reader->manifest().at("checksum").dump() : "", report.missing));
    if (std::ranges::count(sources, sources[0]) != std::ssize(sources)) {
      throw PeerError(
          "Engine::load_weights: the ranks would load different checkpoints or tensors; "
          "give all the same files and prefixes");
    }
    restoration.carry_out();
  });
  return report;
}

}  // namespace tessera
