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
  }
  saved_step_ = engine.global_steps();
  if (resumed_) resumed_step_ = saved_step_;
  ready_ = true;
  return engine;
}

std::filesystem::path RunCheckpoints::save() {
  if (!with_.folder)
    throw UsageError("Trainer::save: there is no folder to save in; give --output");
  Engine& engine = ready_engine();
  Config state = with_.client_state;
  if (with_.data) {
    with_.data->save(state);
    with_.arguments.save(state);
  }
  const auto keep_last = static_cast<int>(with_.arguments.effective().keep_last);
  std::filesystem::path path =
      engine.save_checkpoint(with_.folder->checkpoints(),
                             {.client_state = state, .keep_last = keep_last, .asynchronous = true});
  saved_step_ = engine.global_steps();
  with_.on_save(path);
  return path;
}

void RunCheckpoints::save_if_unsaved() {
  if (with_.folder && saved_step_ != ready_engine().global_steps()) save();
}

}  // namespace tessera::trainer
