#include "engine/step/forward.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "engine/recompute/autocast.h"
#include "engine/world/world_access.h"

namespace tessera {

void Forward::run(const std::function<void()>& fn) {
  try {
    // Evaluation is no part of a step.
    if (!at::GradMode::is_enabled()) return run_model(fn);
    timer_.time(&monitor::PhaseTimes::forward, [&] { run_model(fn); });
  } catch (...) {
    // If this rank's update has failed, that is the cause, and no later call need report it again.
    if (sharded_.updater().has_failed()) sharded_.updater().wait();
    throw;
  }
}

void Forward::run_model(const std::function<void()>& fn) {
  const zero::Plan& plan = sharded_.plan();
  const at::DeviceType type = plan.device.type();
  const c10::DeviceGuard on_device(plan.device);
  if (depth_ == 0) {
    const bool trains = at::GradMode::is_enabled() || model_.root()->is_training();
    trains ? model_.statistics().begin_batch() : model_.statistics().restore_if_not_finite();
  }
  const offload::CpuCachingAllocator::Pass cached(sharded_.cpu_allocator());
  // At stage 3 the cache would keep every weight's copy, even in evaluation.
  const AutocastScope precision(
      type,
      at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type) : autocast_,
      at::autocast::is_autocast_cache_enabled() && !plan.shards_weights());
  ++depth_;
  const World* outer = std::exchange(WorldAccess::in_forward(), &world_);
  const auto leave = c10::make_scope_exit([&] {
    --depth_;
    WorldAccess::in_forward() = outer;
  });
  if (!plan.shards_weights()) {
    // A registered state may run the model while it is being loaded.
    if (!sharded_.order().in_call()) calls_.require_intact("Engine::forward");
    calls_.adopt_moved();
    sharded_.updater().watch();
    return timed(sharded_.context().options().spans, offload::Lane::compute, "forward", {}, 0, fn);
  }
  using Start = zero::Call::Start;
  // Evaluation often takes another way through the model, so it learns a schedule of its own. A
  // schedule with another engine's weights cannot start early: some rank may have destroyed that.
  calls_.run_beside_update(
      {.name = "forward",
       .variant = at::GradMode::is_enabled() ? 1 : 0,
       .may_loop = !at::GradMode::is_enabled(),
       .start = sharded_.gatherer().is_alone() ? Start::early : Start::together},
      [&] { sharded_.forward(fn); });
}

}  // namespace tessera
