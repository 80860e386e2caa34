#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "engine/checkpoint/checkpointable.h"
#include "engine/config/settings.h"
#include "tessera/log.h"

namespace tessera {

/// Loss scaling: DeepSpeed's, or under autocast that of torch's GradScaler. It also counts the
/// updates that were skipped, in any precision.
class GradScaler final : public checkpoints::Checkpointable {
 public:
  GradScaler(const config::PrecisionSettings& precision, LogSink log);

  double scale() const { return scale_; }
  int64_t skipped_steps() const { return skipped_steps_; }

  void after_applied_update();
  /// `overflow` names a parameter whose gradient was not finite, if that was the cause. Throws
  /// `DivergenceError` if training cannot recover from it.
  void after_skipped_update(int64_t step, const std::optional<std::string>& overflow);

  void save(checkpoints::SavePlan& plan, const SaveOptions& options) override;
  void plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                 const LoadOptions& options) override;
  /// What gradients that the saved run had summed must be divided by after that load.
  double rescaling_on_load(const checkpoints::LoadPlan& plan,
                           const checkpoints::Reader& reader) const;

 private:
  /// False if the scale should fall and is at its minimum.
  bool back_off();

  config::LossScaleSettings settings_;
  int64_t max_skipped_steps_;
  LogSink log_;
  double scale_;
  int64_t hysteresis_;  ///< Overflows that it still takes to lower the scale.
  int64_t clean_updates_ = 0;
  int64_t skipped_steps_ = 0;
  int64_t skipped_in_a_row_ = 0;
};

}  // namespace tessera
