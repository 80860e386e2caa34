#include "integrations/trainer/run_checkpoints.h"

#include <utility>

#include "tessera/error.h"

namespace tessera::trainer {

RunCheckpoints::RunCheckpoints(Collaborators collaborators) : with_(std::move(collaborators)) {}

Engine& RunCheckpoints::ready_engine() {
  Engine& engine = with_.engine.initialize();
  if (ready_) return engine;
  if (with_.arguments.effective().resume) {
    resumed_ = engine.load_checkpoint(with_.folder->checkpoints());
  }
  if (resumed_ && with_.data) {
    with_.data->load({.state = resumed_->client_state, .samples = engine.global_samples()},
                     with_.log);
    with_.best.load(resumed_->client_state);
  }
  saved_step_ = engine.global_steps();
  if (resumed_) resumed_step_ = saved_step_;
  ready_ = true;
  return engine;
}

std::filesystem::path RunCheckpoints::save() {
  if (!with_.folder)
    throw UsageError("Trainer::save: there is no folder to save in; give --output");
  std::filesystem::path path =
      start_save({.keep_last = static_cast<int>(with_.arguments.effective().keep_last)});
  has_saved_ = true;
  saved_step_ = ready_engine().global_steps();
  with_.on_save(path);
  return path;
}

std::filesystem::path RunCheckpoints::start_save(SaveOptions options) {
  Engine& engine = ready_engine();
  Config& state = options.client_state = with_.client_state;
  if (with_.data) {
    with_.data->save(state);
    with_.arguments.save(state);
    with_.best.save(state);
  }
  options.exclude_frozen_parameters = with_.excludes_frozen;
  options.asynchronous = true;
  return engine.save_checkpoint(with_.folder->checkpoints(), options);
}

void RunCheckpoints::keep_if_best(const Metrics& metrics, bool scheduled) {
  try {
    if (!with_.best.judge(ready_engine().global_steps(), metrics, scheduled)) return;
  } catch (const UsageError&) {  // On every rank. A mistyped name must not cost the run.
    save_if_unsaved();
    ready_engine().wait_for_checkpoint();
    throw;
  }
  if (!with_.folder) return;
  // A best checkpoint never stands alone, so a run that finds one has resumed the run that saved
  // it.
  if (!resumed_ && !has_saved_) save();
  with_.best.set_path(start_save({.tag = with_.folder->best().filename(), .save_latest = false}));
}

void RunCheckpoints::load_best() {
  const std::optional<BestCheckpoint>& best = with_.best.best();
  if (!best || best->path.empty()) {
    throw UsageError(
        "Trainer::load_best: there is no best checkpoint; train with --best-metric and --output");
  }
  ready_engine().load_checkpoint(best->path.parent_path(),
                                 {.tag = best->path.filename(), .load_module_only = true});
}

void RunCheckpoints::save_if_unsaved() {
  if (with_.folder && saved_step_ != ready_engine().global_steps()) save();
}

}  // namespace tessera::trainer
