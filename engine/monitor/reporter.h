#pragma once

#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "engine/monitor/monitors.h"
#include "engine/monitor/step_metrics.h"

namespace tessera::monitor {

/// Turns each step's metrics into DeepSpeed's lines in the log and its curves in the monitors.
class Reporter {
 public:
  Reporter(const config::Settings& settings, Monitors monitors, LogSink log);

  void report(const StepMetrics& metrics);
  /// A measurement of the user's. Throws `UsageError` for a name that no monitor can take.
  void record(const Measurement& measurement);
  Monitors& monitors() { return monitors_; }

 private:
  int64_t steps_per_print_;
  bool scales_loss_;
  Monitors monitors_;
  LogSink log_;
};

}  // namespace tessera::monitor
