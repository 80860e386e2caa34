#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/config/settings.h"

namespace tessera {

/// What one rank's micro-batch weighs.
struct Weight {
  double factor = 1;     ///< Of its gradient.
  double counted = 1;    ///< What it adds to the total that the sum is divided by.
  bool implied = false;  ///< The user gave none.
};

/// The arithmetic of an accumulation window. Every rank keeps the same one.
class Window {
 public:
  struct Progress {
    bool started = false;
    bool closing = false;
    bool awaits_step = false;
    bool counted = false;  ///< This micro-step has had its implied weight.
    int64_t micro_steps = 0;
    double total = 0;
    /// Weights are summed in multiples of this power of two, near the window's likely total, which
    /// keeps a 16-bit sum in range and costs no precision.
    double unit = 0;
  };

  Window(const config::BatchSettings& batch, int ranks) : batch_(batch), ranks_(ranks) {}

  const config::BatchSettings& batch() const { return batch_; }
  void set_batch_size(int64_t size);
  void set_micro_batch_size(int64_t size);

  bool at_boundary() const;
  void close() { progress.closing = true; }
  bool closing() const { return progress.closing; }
  std::optional<bool> forced_boundary() const { return forced_; }
  void force_boundary(std::optional<bool> boundary) { forced_ = boundary; }

  bool empty() const { return !progress.started; }
  bool awaits_step() const { return progress.awaits_step; }
  int64_t samples() const;

  Weight weigh(std::optional<double> given) const;
  /// Counts one backward, and returns the factor of each rank's gradient.
  std::vector<float> add(std::span<const Weight> weights, int rank);
  /// What turns the sum so far into the mean. Nothing if every micro-batch had weight 0.
  std::optional<double> mean_factor() const;

  void end_micro_step();
  void reset() { progress = {}; }

  Progress progress;

 private:
  void require_empty() const;

  config::BatchSettings batch_;
  int ranks_;
  std::optional<bool> forced_;
};

}  // namespace tessera
