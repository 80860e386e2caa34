#include "tessera/ema.h"

#include <ATen/ops/empty.h>

#include <array>
#include <charconv>

#include "engine/core.h"
#include "tessera/error.h"

namespace tessera {
namespace {

std::string shortest_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

}  // namespace

struct Ema::State {
  static State& of(const Ema& ema) {
    if (!ema.state_) throw UsageError("this Ema was moved from; use the one that it was moved to");
    return *ema.state_;
  }

  /// Holds the engine for one call.
  std::shared_ptr<EngineCore> lock() const {
    if (auto held = engine.lock()) return held;
    throw UsageError("the engine of this Ema was destroyed; read Ema::state_dict before that");
  }

  /// Calls `visit(unit, average, part, device)` for each chunk that this rank owns.
  void each_chunk(EngineCore& core, const auto& visit) {
    for (zero::Unit& unit : core.shards->units()) {
      for (const zero::Range& part : unit.owned().chunks(core.store->options().chunk_numel)) {
        visit(unit, averages->at(&unit), part, unit.plan().state.device);
      }
    }
    core.store->finish();
  }

  std::weak_ptr<EngineCore> engine;
  double decay = 0;
  std::shared_ptr<Averages> averages = std::make_shared<Averages>();
};

Ema::Ema(Engine& engine, double decay, const std::string& name)
    : state_(std::make_unique<State>(State{engine.core_})) {
  EngineCore& core = engine.core();
  core.call_on_shards("Ema", [&] {
    set_decay(decay);
    if (!core.averages[name].expired()) {
      throw UsageError("this engine has an Ema \"" + name +
                       "\" already; give this one another name");
    }
    core.averages[name] = state_->averages;
    for (zero::Unit& unit : core.shards->units()) {
      (*state_->averages)[&unit] = offload::Array(*core.store, MemoryKind::optimizer_state,
                                                  unit.plan().state, at::kFloat, unit.owned());
    }
    state_->each_chunk(
        core, [](zero::Unit& unit, offload::Array& average, zero::Range part, at::Device device) {
          average.write(part, unit.read_values(part, device));
        });
  });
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
  const std::shared_ptr<EngineCore> core = State::of(*this).lock();
  core->require_between_calls("Ema::update");
  core->call_on_shards("Ema::update", [&] {
    // Each rank averages its own shards, so with two decays they would no longer fit together.
    core->sequencer().meet("an average with the decay " + shortest_text(state_->decay));
    state_->each_chunk(
        *core, [&](zero::Unit& unit, offload::Array& average, zero::Range part, at::Device device) {
          offload::Lease lease = average.lease(part, offload::Access::modify, device);
          lease[part].lerp_(unit.read_values(part, device), 1 - state_->decay);
          lease.finish();
        });
  });
}

void Ema::with_weights(const std::function<void()>& fn) {
  const std::shared_ptr<EngineCore> core = State::of(*this).lock();
  core->require_between_calls("Ema::with_weights");
  // Each rank sets aside all that it keeps, so that it can restore them whatever the others do.
  std::vector<std::pair<zero::Unit*, at::Tensor>> own_weights;
  const auto restore = [&] {
    core->lent = false;
    core->gatherer->release_all();
    core->ranks.channel(core->shards->plan().device).finish();
    for (const auto& [unit, weights] : own_weights) unit->weights().write(unit->kept(), weights);
    core->store->finish();
  };
  try {
    core->call_on_shards("Ema::with_weights", [&] {
      for (zero::Unit& unit : core->shards->units()) {
        const at::Tensor weights = at::empty({unit.kept().size()}, unit.plan().dtype);
        unit.weights().read(unit.kept(), weights);
        own_weights.emplace_back(&unit, weights);
      }
      state_->each_chunk(*core, [](zero::Unit& unit, offload::Array& average, zero::Range part,
                                   at::Device device) {
        unit.weights().write(part, zero::read_floats(average, part, device).to(unit.plan().dtype));
      });
      core->sequencer().lockstep("the averaged weights", [&] {
        for (zero::Unit& unit : core->shards->units()) core->shards->publish(unit);
      });
    });
    core->lent = true;
    fn();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

StateDict Ema::state_dict(const StateDictOptions& options) {
  const std::shared_ptr<EngineCore> core = State::of(*this).lock();
  StateDict state;
  core->call_on_shards("Ema::state_dict", [&] {
    state = core->whole_state(options, [&](zero::Unit& unit, zero::Range part) {
      return zero::read_floats(state_->averages->at(&unit), part, at::kCPU);
    });
  });
  return state;
}

}  // namespace tessera
