#include "tessera/ema.h"

#include "engine/ema_weights.h"
#include "tessera/error.h"

namespace tessera {

struct Ema::State {
  static State& of(const Ema& ema) {
    if (!ema.state_) throw UsageError("this Ema was moved from; use the one that it was moved to");
    return *ema.state_;
  }

  /// Keeps the engine for one call.
  std::shared_ptr<EmaWeights> lock() const {
    if (auto held = averages.lock()) return held;
    throw UsageError("the engine of this Ema was destroyed; read Ema::state_dict before that");
  }

  std::weak_ptr<EmaWeights> averages;
  double decay = 0;
  std::shared_ptr<Average> average = {};
};

Ema::Ema(Engine& engine, double decay, const std::string& name)
    : state_(std::make_unique<State>(State{engine.averages()})) {
  state_->average = state_->lock()->add(name, [&] { set_decay(decay); });
}

Ema::Ema(Ema&&) noexcept = default;
Ema& Ema::operator=(Ema&&) noexcept = default;
Ema::~Ema() = default;

void Ema::set_decay(double decay) {
  if (!(decay >= 0 && decay <= 1)) {
    throw UsageError(c10::str("Ema: the decay is ", decay, "; choose one from 0 to 1"));
  }
  State::of(*this).decay = decay;
}

void Ema::update() {
  const State& state = State::of(*this);
  state.lock()->update(*state.average, state.decay);
}

void Ema::with_weights(const std::function<void()>& fn) {
  const State& state = State::of(*this);
  state.lock()->with_weights(*state.average, fn);
}

StateDict Ema::state_dict(const StateDictOptions& options) {
  const State& state = State::of(*this);
  return state.lock()->state_dict(*state.average, options);
}

}  // namespace tessera
