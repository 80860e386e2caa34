#include "engine/step/call_runner.h"

#include <utility>

#include "tessera/error.h"

namespace tessera {

zero::Call CallRunner::as_this_engines(zero::Call call, Update update) {
  if (!call.name.starts_with("Ema")) call.name = "Engine::" + call.name;
  if (engine_number_ > 0) call.name += c10::str(" of engine ", engine_number_);
  call.check = [this, update, name = call.name, check = std::move(call.check)] {
    if (update == Update::ends_first) sharded_.updater().wait();
    require_intact(name);
    adopt_moved();
    if (check) check();
  };
  return call;
}

void CallRunner::on_shards(const std::string& name, const std::function<void()>& body) {
  run({.name = name}, [&] {
    sharded_.wait();
    body();
  });
}

void CallRunner::on_model(const std::string& name, const std::function<void()>& body) {
  on_shards(name, [&] {
    model_.require_known_parameters();
    sharded_.replicas().require_same();
    model_.statistics().restore_if_not_finite();
    body();
  });
}

void CallRunner::adopt_moved() {
  model_.adopt_moved_buffers();
  sharded_.adopt_moved();
}

void CallRunner::require_between_calls(const std::string& name) const {
  if (!sharded_.order().in_call() && state_ != EngineState::ema_swapped) return;
  throw UsageError(name + " cannot run inside forward, backward, with_gathered or " +
                   "Ema::with_weights; call it after that has returned");
}

void CallRunner::require_between_steps(const std::string& name) const {
  require_between_calls(name);
  if (!in_closure_) return;
  throw UsageError(name + " cannot run inside the closure of Engine::step, where the optimizer " +
                   "is in the middle of its update; call it after that has returned");
}

void CallRunner::require_intact(const std::string& name) const {
  const EngineState found = state();
  const bool write_lost = sharded_.context().lost_writes().has(offload::Written::state);
  if (write_lost || sharded_.updater().has_failed()) sharded_.updater().wait();
  if (write_lost) sharded_.context().finish();
  switch (found) {
    case EngineState::ready:
    case EngineState::ema_swapped:
      return;
    case EngineState::updating:
      throw UsageError(name + ": an earlier step failed part of the way, so the weights may be " +
                       "half updated; start again from a checkpoint");
    case EngineState::loading:
      throw UsageError(name + ": an earlier load failed part of the way; load a checkpoint again");
    case EngineState::write_lost:
      throw UsageError(name + ": an earlier write to a swap file failed, so the weights or their " +
                       "state lack a change; start again from a checkpoint");
    case EngineState::handing_back:
      throw UsageError(name + ": the engine has given up its state; call destroy again");
  }
}

EngineState CallRunner::state() const {
  if (state_ != EngineState::ready) return state_;
  if (sharded_.updater().has_failed()) return EngineState::updating;
  return sharded_.context().lost_writes().has(offload::Written::state) ? EngineState::write_lost
                                                                       : state_;
}

void CallRunner::enter(EngineState next) {
  TORCH_INTERNAL_ASSERT(state_ == EngineState::ready || next == EngineState::ready ||
                        next == EngineState::handing_back);
  state_ = next;
  sharded_.updater().forget_failure();
}

void CallRunner::mend() {
  enter(EngineState::ready);
  sharded_.context().lost_writes().forget(offload::Written::state);
}

}  // namespace tessera
