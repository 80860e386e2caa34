#pragma once

#include <functional>
#include <memory>

#include "tessera/engine.h"
#include "tessera/export.h"

namespace tessera {

/// An exponential moving average of an engine's parameters, in fp32 or fp64. It is sharded like the
/// optimizer state and rests where that does. Every method is collective, the constructor too.
class TESSERA_API Ema {
 public:
  /// Starts from the present weights. The engine must outlive every call. While the average lives,
  /// the engine's checkpoints save and load it under `name`.
  Ema(Engine& engine, double decay, const std::string& name = "ema");
  Ema(Ema&&) noexcept;
  Ema& operator=(Ema&&) noexcept;
  /// With NVMe offload, its space in the swap file is freed only with the engine.
  ~Ema();

  /// average = decay * average + (1 - decay) * weights
  void update();
  void set_decay(double decay);

  /// Runs `fn` while the model has the averaged weights, and then gives it its own back. Inside,
  /// use `Engine::forward` as usual. Buffers stay the model's.
  void with_weights(const std::function<void()>& fn);

  /// Like `Engine::state_dict`, with the averaged weights.
  StateDict state_dict(const StateDictOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
