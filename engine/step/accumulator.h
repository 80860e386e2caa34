#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/checkpoint/checkpointable.h"
#include "engine/model/model.h"
#include "engine/step/grad_scaler.h"
#include "offload/host_copy.h"
#include "zero/sharded_model.h"

namespace tessera {

/// What one rank's micro-batch weighs.
struct BatchWeight {
  double factor = 1;     ///< Of its gradient.
  double counted = 1;    ///< What it adds to the total that the sum is divided by.
  bool implied = false;  ///< The user gave none.
};

/// Losses times their weights, and the total that makes a mean of them.
struct LossSum {
  double weighted = 0;
  double weight = 0;
};

/// Gradient accumulation. A *window* is the micro-batches that go into one update: this counts and
/// weighs them, alike on every rank, while `zero::Reducer` sums their gradients.
class Accumulator final : public checkpoints::Checkpointable {
 public:
  /// Changed batch sizes are written into `config`. Losses are kept only with `keeps_losses`.
  Accumulator(const config::BatchSettings& batch, Config& config, const Model& model,
              zero::ShardedModel& sharded, const GradScaler& scaler, bool keeps_losses);

  const config::BatchSettings& batch() const { return batch_; }
  void set_batch_size(int64_t size);
  void set_micro_batch_size(int64_t size);

  /// Whether the present micro-batch is the window's last.
  bool at_boundary() const;
  /// Whether the next backward is likely to be the last before an update.
  bool expects_update() const;
  void close() { window_.closing = true; }
  bool closing() const { return window_.closing; }
  void force_boundary(std::optional<bool> boundary) { forced_ = boundary; }

  bool empty() const { return !window_.started; }
  bool awaits_step() const { return window_.awaits_step; }
  /// This rank has had a weight above 0.
  bool contributed() const { return window_.contributed; }
  int64_t samples() const;
  double total_weight() const { return window_.total; }
  /// What turns the sum so far into the mean. Nothing if every micro-batch had weight 0.
  std::optional<double> mean_factor() const;
  /// This rank's. It waits for the device if it has to.
  LossSum loss() const;
  /// The loss whose gradient the update uses, from the sum over all ranks.
  double mean_of(const LossSum& all) const;
  void keep_losses_anyway(bool keep) { keeps_losses_anyway_ = keep; }

  BatchWeight weigh(std::optional<double> given) const;
  /// Whether the window's gradients are held until its end, as under DDP's no_sync.
  bool no_sync() const;
  /// Counts one backward, given every rank's weight, and starts the reducer's pass.
  /// It is the window's `last` if every rank `expects_update`.
  void begin_backward(std::span<const BatchWeight> weights, bool last);
  void end_backward(const at::Tensor& loss, const BatchWeight& own);
  /// Throws `UsageError` if a backward of this window has begun and not ended.
  void require_complete_gradients() const;
  /// Throws if some were lost on their way to a swap file: first the cause, and then `UsageError`.
  /// Only this rank may know, so it is for collective calls.
  void require_stored_gradients() const;
  void end_micro_step();
  /// Drops the gradients, and starts a new window.
  void reset();
  /// The same, and drops a failure to store them too.
  void discard();

  // In saved_window.cpp.
  void save(checkpoints::SavePlan& plan, const SaveOptions& options) override;
  void plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                 const LoadOptions& options) override;

 private:
  struct Window {
    bool started = false;
    bool closing = false;
    bool awaits_step = false;
    bool counted = false;  ///< This micro-step has had its implied weight.
    bool contributed = false;
    bool no_sync = false;
    bool backward_failed = false;
    int64_t micro_steps = 0;
    double total = 0;
    /// Weights are summed in multiples of this power of two, near the window's likely total, which
    /// keeps a 16-bit sum in range and costs no precision.
    double unit = 0;
    std::vector<std::pair<offload::HostCopy, double>> losses = {};  ///< Each with its factor.
    double loss_weight = 0;
  };

  bool can_hold_gradients() const;
  void require_empty() const;
  void write_batch_to_config();
  void plan_batch(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader);
  void plan_window(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader);

  config::BatchSettings configured_;
  config::BatchSettings batch_;
  Config& config_;
  const Model& model_;
  zero::ShardedModel& sharded_;
  const GradScaler& scaler_;
  int ranks_;
  bool keeps_losses_;
  bool keeps_losses_anyway_ = false;
  std::optional<bool> forced_;
  Window window_;
};

}  // namespace tessera
