#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/checkpoint/lineage.h"
#include "engine/monitor/monitors.h"
#include "engine/monitor/trial_report.h"
#include "engine/window.h"

namespace tessera {

struct EngineCore;

/// Losses times their weights, and the total that makes a mean of them.
struct LossSum {
  double weighted = 0;
  double weight = 0;
};

/// Measures training for the log, the monitors and the tuner. It touches no tensor and waits for
/// no device unless one of them needs that.
class Reporter {
 public:
  /// `autograd` is the part of `backward` that does not wait for other ranks at its ends.
  enum class Phase { forward, backward, autograd, step };

  explicit Reporter(EngineCore& core) : core_(core) {}

  // For `initialize`, in this order.

  /// `config`, with the tuner's overrides in a trial.
  Config begin(const Config& config);
  /// Collective.
  void open(const std::vector<std::shared_ptr<Monitor>>& own);
  /// `host_bytes` are those of the model's own copy of its parameters.
  void note_plan(const config::ModelSize& model, at::Device device, int64_t host_bytes);

  template <class Work>
  void time(Phase phase, const Work& work) {
    // The engine may be called again from inside `forward` or a recomputation.
    if (!timing_ || (depth_ > 0 && phase != Phase::autograd)) return work();
    measure(phase, work);
  }

  void note_input(const at::Tensor& input);
  void note_micro_batch_read() { update_.read_micro_batch = true; }
  void note_loss(const at::Tensor& loss, const Weight& weight);
  /// This rank's, in the open window.
  LossSum loss() const;
  void drop_loss();

  /// At a boundary, once the counters have moved. `loss` is that of all ranks.
  void after_update(const LossSum& loss, int64_t samples);
  void after_load(const checkpoints::Lineage& checkpoint, bool branches);
  /// From any thread.
  void after_save_as_latest() { monitors_.note_save(); }
  void record(const std::string& name, double value);

 private:
  using Clock = std::chrono::steady_clock;

  void measure(Phase phase, const std::function<void()>& work);
  void print_progress(double loss) const;
  void add(std::vector<Measurement>& to, const std::string& name, double value) const;
  void add_optimizers(std::vector<Measurement>& to) const;
  void add_times(std::vector<Measurement>& to);
  void report_to_tuner(int64_t samples);

  EngineCore& core_;
  monitor::Monitors monitors_;

  bool wants_loss_ = false;
  std::vector<std::pair<at::Tensor, double>> losses_;  ///< Each with its factor.
  double loss_weight_ = 0;

  bool timing_ = false;
  int depth_ = 0;
  std::array<double, 4> milliseconds_ = {};  ///< By phase, since the last boundary.

  std::optional<monitor::Trial> trial_;
  std::string given_config_;
  monitor::TrialUpdate update_;
  bool first_batch_done_ = false;
  Clock::time_point last_boundary_ = Clock::now();
};

}  // namespace tessera
