#include "integrations/command/bench/step_times.h"

#include <chrono>
#include <utility>
#include <vector>

#include "offload/stream.h"

namespace tessera::bench {
namespace {

class Stopwatch {
 public:
  /// Seconds since the last call.
  double lap() {
    const auto earlier = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last_ - earlier).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

double slowest_median(const World& world, std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return world.all_reduce(seconds[seconds.size() / 2], ReduceOp::max);
}

}  // namespace

PhaseSeconds time_phases(Engine& engine, const RunForward& forward, int steps) {
  Stopwatch watch;
  const auto lap = [&] {
    engine.wait_for_update();
    offload::Event::now(engine.device()).wait();
    return watch.lap();
  };
  std::vector<PhaseSeconds> all(steps);
  for (PhaseSeconds& step : all) {
    lap();
    for (bool first = true, open = true; open; first = false) {
      const at::Tensor loss = forward();
      step.forward += lap();
      if (first) step.first_forward = step.forward;
      engine.backward(loss);
      step.backward += lap();
      open = engine.step() == StepResult::accumulating;
      step.update += lap();
    }
  }
  PhaseSeconds median;
  for (const auto phase : {&PhaseSeconds::forward, &PhaseSeconds::backward,
                           &PhaseSeconds::first_forward, &PhaseSeconds::update}) {
    std::vector<double> seconds;
    seconds.reserve(all.size());
    for (const PhaseSeconds& step : all) seconds.push_back(step.*phase);
    median.*phase = slowest_median(engine.world(), std::move(seconds));
  }
  return median;
}

double time_step(Engine& engine, const RunForward& forward, int steps) {
  constexpr int kWarmUp = 2;
  Stopwatch watch;
  std::vector<double> seconds;
  // A skipped update, as fp16 begins with, would be too quick.
  for (int applied = 0; std::ssize(seconds) < steps;) {
    engine.backward(forward());
    const StepResult result = engine.step();
    if (result == StepResult::accumulating) continue;
    const double lap = watch.lap();
    if (result == StepResult::applied && ++applied > kWarmUp) seconds.push_back(lap);
  }
  return slowest_median(engine.world(), std::move(seconds));
}

}  // namespace tessera::bench
