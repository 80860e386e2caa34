#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <optional>
#include <string>

#include "engine/monitor/step_metrics.h"
#include "engine/monitor/trial_report.h"
#include "zero/sharded_model.h"

namespace tessera {

/// Measures an engine for `tessera tune`. An engine that has one saves and monitors nothing.
class TrialObserver {
 public:
  TrialObserver(const Config& config, int rank, const LogSink& log)
      : trial_(rank, log), given_(config) {}

  /// The program's, with the tuner's overrides.
  Config config() const { return trial_.apply(given_); }

  /// `host_bytes` are those of the model's own copy of its parameters.
  void note_plan(const Config& resolved, const config::ModelSize& model, int64_t host_bytes,
                 at::Device device, int ranks) const;
  void note_input(const at::Tensor& input);
  void note_micro_batch_read() { update_.read_micro_batch = true; }
  void note_backward(std::optional<double> weight);
  void note_boundary(const monitor::StepMetrics& metrics, zero::ShardedModel& sharded);

 private:
  using Clock = std::chrono::steady_clock;

  monitor::Trial trial_;
  Config given_;
  monitor::TrialUpdate update_;
  bool first_batch_done_ = false;
  Clock::time_point last_boundary_ = Clock::now();
};

}  // namespace tessera
