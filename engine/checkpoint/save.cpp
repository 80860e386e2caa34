#include <ATen/Context.h>

#include "engine/checkpoint/buffer_state.h"
#include "engine/checkpoint/optimizer_state.h"
#include "engine/checkpoint/writer.h"
#include "engine/trial.h"
#include "offload/host/limits.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera {
namespace {

using checkpoints::Draft;
using checkpoints::Json;
using offload::Range;

/// Saves talk under a tag of their own, one for each engine, since they may run beside training.
constexpr int kFirstSaveLane = 1000;

/// By parameter, whether its unit has masters on any rank. Each rank makes its own on demand.
std::vector<bool> with_masters(EngineCore& core) {
  std::string own;
  for (const zero::Parameter& parameter : core.shards->parameters()) {
    own += parameter.unit->has_masters() ? 'y' : 'n';
  }
  std::vector<bool> any(own.size());
  for (const std::string& ballot : core.sequencer().meet("the masters", own)) {
    for (size_t i = 0; i < any.size(); ++i) any[i] = any[i] || ballot.at(i) == 'y';
  }
  return any;
}

void draft_parameters(Draft& draft, EngineCore& core, bool exclude_frozen) {
  const std::vector<bool> mastered = with_masters(core);
  Json& list = draft.common["parameters"] = Json::array();
  for (const zero::Parameter& parameter : core.shards->parameters()) {
    const bool trains = parameter.tensor.requires_grad();
    Json& entry =
        list.emplace_back(Json{{"names", core.inventory->parameters()[parameter.index].names}});
    if (parameter.updated) entry["updated"] = true;
    entry["frozen"] = !trains;
    if (trains != core.trained_at_first[parameter.index]) entry["trains"] = trains;
    if (const auto thaw = core.freezer->thaws().find(parameter.index);
        thaw != core.freezer->thaws().end()) {
      entry["thaws_at"] = thaw->second;
    }
    if (exclude_frozen && !trains && !parameter.updated) {
      entry["excluded"] = true;
      continue;
    }
    if (mastered[parameter.index] && !trains && !parameter.updated) entry["master"] = true;
    zero::Unit& unit = *parameter.unit;
    const std::string name = checkpoints::kWeights + parameter.name;
    if (!unit.has_masters()) {
      draft.add_shard(name, parameter, unit.weights());
      continue;
    }
    draft.add_shard(name, parameter, at::kFloat,
                    [&unit](Range part) { return unit.read_values(part, at::kCPU); });
  }
}

void draft_window(Draft& draft, EngineCore& core) {
  if (core.window->empty()) return;
  const std::vector<bool> used =
      core.reducer->complete(core.sequencer().meet("the open window", core.reducer->ballot()));
  core.store->finish();
  const Window::Progress& progress = core.window->progress;
  draft.common["window"] = {{"micro_steps", progress.micro_steps},
                            {"awaits_step", progress.awaits_step},
                            {"closing", progress.closing},
                            {"total", progress.total},
                            {"unit", progress.unit}};
  draft.own["window"] = {{"counted", progress.counted}, {"contributed", core.contributed}};
  for (const zero::Parameter& parameter : core.shards->parameters()) {
    if (!used[parameter.index]) continue;
    draft.add_shard(checkpoints::kGradients + parameter.name, parameter,
                    parameter.unit->gradients());
  }
}

void draft_counters(Draft& draft, EngineCore& core) {
  const Counters& counters = core.counters;
  draft.common["counters"] = {
      {"global_steps", counters.global_steps},         {"global_samples", counters.global_samples},
      {"micro_steps", counters.micro_steps},           {"skipped_steps", counters.skipped_steps},
      {"skipped_in_a_row", counters.skipped_in_a_row}, {"last_applied", counters.last_applied}};
  const config::BatchSettings& batch = core.window->batch();
  draft.common["batch"] = {{"global", batch.global},
                           {"micro", batch.micro},
                           {"accumulation", batch.accumulation},
                           {"changed", batch.global != core.settings().batch.global ||
                                           batch.micro != core.settings().batch.micro}};
  if (const auto forced = core.window->forced_boundary())
    draft.common["batch"]["forced_boundary"] = *forced;
  if (core.window->empty() && core.window->closing()) draft.common["batch"]["closing"] = true;
  const LossScaler::State& scaler = core.scaler->state;
  draft.common["loss_scale"] = {{"dynamic", core.settings().precision.loss_scale.dynamic},
                                {"scale", scaler.scale},
                                {"credit", scaler.credit},
                                {"clean_updates", scaler.clean_updates}};
}

/// The generators, the user's states and the averages.
void draft_registered(Draft& draft, EngineCore& core) {
  const std::string own = checkpoints::rank_prefix(core.ranks.rank());
  for (const at::Device device : core.random_devices()) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    draft.add_whole(c10::str(own, "random/", device.type()), generator.get_state());
  }
  Json& states = draft.own["states"] = Json::object();
  for (const auto& [name, stateful] : core.statefuls) {
    Json& keys = states[name] = Json::array();
    for (const auto& item : stateful.save()) {
      if (!item.value().defined() || item.value().layout() != at::kStrided) {
        throw UsageError("the state \"" + name + "\" saves \"" + item.key() +
                         "\" undefined or sparse; save dense tensors only");
      }
      keys.push_back({item.key(), c10::str(own, "state/", draft.entries.size())});
      draft.add_whole(keys.back()[1], item.value());
    }
  }
  Json& averages = draft.common["averages"] = Json::array();
  for (const auto& [name, held] : core.averages) {
    const std::shared_ptr<Averages> arrays = held.lock();
    if (!arrays) continue;
    averages.push_back(name);
    for (const zero::Parameter& parameter : core.shards->parameters()) {
      draft.add_shard(checkpoints::ema_prefix(name) + parameter.name, parameter,
                      arrays->at(parameter.unit));
    }
  }
}

/// Otherwise tensors would lack pieces, and a checkpoint that cannot load would replace a good one.
void require_same_shards(EngineCore& core, const Draft& draft) {
  const zero::Ballots sums = core.sequencer().meet(
      "the tensors to save", checkpoints::checksum(std::as_bytes(std::span(draft.sharded))));
  for (size_t rank = 1; rank < sums.size(); ++rank) {
    if (sums[rank] == sums[0]) continue;
    throw PeerError(
        c10::str("Engine::save_checkpoint: ranks 0 and ", rank,
                 " would save different tensors; on every rank, pass the same options, ",
                 "freeze and group alike, and keep each Ema alive"));
  }
}

/// Whether every rank has room for a copy of its share, with as much again to spare.
bool copy_fits(EngineCore& core, const Draft& draft) {
  const bool fits = 2 * draft.bytes() * core.ranks.local_size() < offload::available_host_bytes();
  return std::ranges::count(core.sequencer().meet("the room for a copy", fits ? "yes" : "no"),
                            "no") == 0;
}

/// For what runs outside the engine's call, which would name itself.
void as_part_of_a_save(const std::function<void()>& work) {
  try {
    work();
  } catch (const PeerError& error) {
    throw PeerError(c10::str("Engine::save_checkpoint: ", error.what()));
  }
}

}  // namespace

std::filesystem::path Engine::save_checkpoint(const std::filesystem::path& folder,
                                              const SaveOptions& options) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::save_checkpoint");
  ++engine.lineage.saves[engine.lineage.writer];
  const checkpoints::Destination destination{
      .root = std::filesystem::absolute(folder.empty() ? "." : folder),
      .tag = options.tag.empty() ? c10::str("global_step", global_steps()) : options.tag,
      .chosen_by_user = !options.tag.empty(),
      .latest = options.save_latest,
      .keep_last = options.keep_last,
      .run = engine.lineage};
  if (in_trial()) return folder / destination.tag;
  auto draft = std::make_shared<Draft>();
  bool in_background = false;
  engine.call_on_model("save_checkpoint", [&] {
    engine.finish_saving();
    checkpoints::check_tag(destination.tag);
    engine.require_sound_window();
    engine.sequencer().meet(c10::str(options.asynchronous ? "an asynchronous" : "a", " save as \"",
                                     destination.tag, "\""));
    engine.optimizers->rescan();
    engine.store->finish();
    draft->common["client_state"] = options.client_state.to_json();
    draft_parameters(*draft, engine, options.exclude_frozen_parameters);
    draft_buffers(*draft, engine);
    draft_window(*draft, engine);
    draft_optimizers(*draft, engine);
    draft_counters(*draft, engine);
    draft_registered(*draft, engine);
    require_same_shards(engine, *draft);
    in_background = options.asynchronous && copy_fits(engine, *draft);
    if (in_background) {
      draft->detach();
    } else if (options.asynchronous) {
      engine.log(LogLevel::notice,
                 "a copy of the checkpoint does not fit in host memory, so training "
                 "waits while it is written");
    }
  });
  std::shared_ptr<checkpoints::Writer> writer;
  as_part_of_a_save([&] {
    writer = std::make_shared<checkpoints::Writer>(
        destination, engine.ranks.mesh(), kFirstSaveLane + static_cast<int>(engine.number));
  });
  const checkpoints::Claim claim = writer->claim();
  // The copy and the folder's lock go as soon as it has run.
  auto write = [draft = std::move(draft), writer = std::move(writer), &engine]() mutable {
    as_part_of_a_save([&] {
      std::exchange(writer, nullptr)->write(*std::exchange(draft, nullptr), [&] {
        engine.reporter.after_save_as_latest();
      });
    });
  };
  if (in_background) {
    engine.saving = std::async(std::launch::async, std::move(write));
  } else {
    write();
  }
  for (const std::string& warning : claim.warnings) engine.log(LogLevel::warning, warning);
  return folder / claim.tag;
}

void Engine::wait_for_checkpoint() { core().finish_saving(); }

void Engine::register_state(const std::string& name, Stateful state) {
  if (!state.save || !state.load) {
    throw UsageError("Engine::register_state: \"" + name +
                     "\" needs both functions, save and load");
  }
  core().statefuls[name] = std::move(state);
}

}  // namespace tessera
