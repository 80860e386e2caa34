#pragma once

#include <functional>
#include <optional>

#include "engine/step/call_runner.h"
#include "engine/step/phase_timer.h"

namespace tessera {

/// `Engine::forward`: runs the user's function on the device, under autocast, and at stage 3 as a
/// collective call in which weights are gathered.
class Forward {
 public:
  Forward(CallRunner& calls, Model& model, zero::ShardedModel& sharded, PhaseTimer& timer,
          const World& world, std::optional<at::ScalarType> autocast)
      : calls_(calls),
        model_(model),
        sharded_(sharded),
        timer_(timer),
        world_(world),
        autocast_(autocast) {}

  void run(const std::function<void()>& fn);
  bool is_running() const { return depth_ > 0; }

 private:
  void run_model(const std::function<void()>& fn);

  CallRunner& calls_;
  Model& model_;
  zero::ShardedModel& sharded_;
  PhaseTimer& timer_;
  const World& world_;
  std::optional<at::ScalarType> autocast_;  ///< The config's. The caller's own wins over it.
  int depth_ = 0;
};

}  // namespace tessera
