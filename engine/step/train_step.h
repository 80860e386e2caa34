#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/checkpoint/checkpointer.h"
#include "engine/optim/optimizers.h"
#include "engine/step/accumulator.h"
#include "engine/step/call_runner.h"
#include "engine/step/phase_timer.h"

namespace tessera {

struct StepCounters {
  int64_t global_steps = 0;  ///< Accumulation boundaries, skipped updates included.
  int64_t global_samples = 0;
  int64_t micro_steps = 0;
  bool last_applied = false;
};

/// `Engine::step`. At an accumulation boundary it goes through five phases: reduce, norm, decide,
/// update and publish. It owns their order and the counters, and leaves the work to its parts.
class TrainStep final : public checkpoints::Checkpointable {
 public:
  struct Parts {
    CallRunner& calls;
    Model& model;
    zero::ShardedModel& sharded;
    optim::Optimizers& optimizers;
    Accumulator& accumulator;
    GradScaler& scaler;
    checkpoints::Checkpointer& checkpointer;
    PhaseTimer& timer;
  };
  struct Callbacks {
    /// Inside the collective call, if the update is to be applied. It gets
    /// `Reducer::forward_order`.
    std::function<void(std::span<const int32_t>)> before_update;
    /// Last, once the counters and schedules have moved.
    std::function<void(const monitor::StepMetrics&)> on_boundary;
  };

  TrainStep(const Parts& parts, LogSink log, Callbacks callbacks);

  /// Collective at a boundary.
  StepResult run();
  /// Collective. Returns the loss before the update. See Note [Closures].
  double run(const std::function<void()>& closure);

  const StepCounters& counters() const { return counters_; }
  int64_t applied_updates() const { return counters_.global_steps - parts_.scaler.skipped_steps(); }

  void save(checkpoints::SavePlan& plan, const SaveOptions& options) override;
  void plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                 const LoadOptions& options) override;

 private:
  struct RankSummary;
  struct StepOutcome;

  StepOutcome run_boundary();
  void run_window(const std::function<void()>& closure);
  StepOutcome evaluate(bool is_first);
  void update_with(optim::EngineOptimizer& taker, const std::function<void()>& closure,
                   StepOutcome& outcome);
  void reduce();
  std::function<optim::SquaredNorms()> norm();
  StepOutcome decide(const std::vector<RankSummary>& all);
  void update(const StepOutcome& outcome);
  void update_fused(const StepOutcome& outcome);
  void publish(const StepOutcome& outcome);

  zero::Call boundary_call() const;
  RankSummary summarize(const std::function<optim::SquaredNorms()>& norms);
  void require_agreement(const std::vector<RankSummary>& all);
  void require_backward() const;
  void end_micro_step();
  monitor::StepMetrics metrics_of(const StepOutcome& outcome, int64_t samples);

  Parts parts_;
  LogSink log_;
  Callbacks callbacks_;
  StepCounters counters_;
};

}  // namespace tessera
