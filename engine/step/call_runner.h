#pragma once

#include <functional>
#include <string>
#include <utility>

#include "engine/model/model.h"
#include "zero/sharded_model.h"

namespace tessera {

/// What an engine's weights and optimizer state are at present, which decides the calls it takes.
enum class EngineState {
  ready,
  ema_swapped,  ///< Inside `Ema::with_weights`. The weights may only be read.
  // An engine that is found in one of these has failed there. Only a whole checkpoint mends it.
  updating,
  loading,
  write_lost,
  handing_back,
};

/// Runs an engine's collective calls. Each first ends a pending update, checks the engine's state,
/// and takes in tensors that the user has moved. See `zero::CollectiveOrder::call`.
class CallRunner {
 public:
  using Explain = std::function<void(c10::OutOfMemoryError&)>;

  /// `engine_number` tells its calls from those of the world's other engines. `explain` adds to an
  /// error on its way out of one.
  CallRunner(Model& model, zero::ShardedModel& sharded, int64_t engine_number, Explain explain)
      : model_(model),
        sharded_(sharded),
        engine_number_(engine_number),
        explain_(std::move(explain)) {}

  /// `work` is a body, or what prepares a message and a body.
  template <class... Work>
  void run(const zero::Call& call, const Work&... work) {
    run_as(call, Update::ends_first, work...);
  }
  /// For a body that waits for each pending unit when it needs it.
  void run_beside_update(const zero::Call& call, const std::function<void()>& body) {
    run_as(call, Update::goes_on, body);
  }
  /// For a body that reads or changes shards: gathered weights are written back first.
  void on_shards(const std::string& name, const std::function<void()>& body);
  /// For one that reads out the whole model, which must be the same on all ranks.
  void on_model(const std::string& name, const std::function<void()>& body);

  /// Takes in tensors that `set_data` or `torch::load` gave other memory.
  void adopt_moved();
  /// Throws `UsageError` if a call is under way, or the weights are an EMA's.
  void require_between_calls(const std::string& name) const;
  /// For a call that saves or replaces the optimizer's state. Also throws inside a closure.
  void require_between_steps(const std::string& name) const;
  bool in_closure() const { return in_closure_; }
  void set_in_closure(bool inside) { in_closure_ = inside; }
  /// Throws `UsageError` if a failure has left the weights or their state half changed, or first
  /// that failure itself if no call has thrown it yet.
  void require_intact(const std::string& name) const;

  EngineState state() const;
  /// Every change is from `ready` or to it, except that an engine may always be destroyed.
  void enter(EngineState next);
  /// Enters `ready` from any failure, for the load of a whole checkpoint.
  void mend();

 private:
  enum class Update { ends_first, goes_on };

  template <class... Work>
  void run_as(const zero::Call& call, Update update, const Work&... work) {
    try {
      timed(sharded_.context().options().spans, offload::Lane::compute, call.name, {}, 0,
            [&] { sharded_.order().call(as_this_engines(call, update), work...); });
    } catch (c10::OutOfMemoryError& error) {
      explain_(error);
      throw;
    }
  }
  zero::Call as_this_engines(zero::Call call, Update update);

  Model& model_;
  zero::ShardedModel& sharded_;
  int64_t engine_number_;
  Explain explain_;
  EngineState state_ = EngineState::ready;
  bool in_closure_ = false;
};

}  // namespace tessera
