#include "engine/monitor/reporter.h"

#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

#include "engine/files/file.h"
#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera::monitor {
namespace {

/// What tells the curves of a further optimizer from the main one's.
std::string suffix_of(const OptimizerMetrics& optimizer) {
  return optimizer.name.empty() ? "" : "_" + optimizer.name;
}

std::string progress_line(const StepMetrics& metrics) {
  std::ostringstream line;
  line << "step=" << metrics.global_steps << ", skipped=" << metrics.skipped_steps
       << ", loss=" << metrics.loss.value_or(NAN);
  for (const OptimizerMetrics& optimizer : metrics.optimizers) {
    const auto list = [&](const char* label, const std::vector<std::optional<double>>& values) {
      line << ", " << label << suffix_of(optimizer) << "=[";
      const char* separator = "";
      for (const std::optional<double>& value : values) {
        line << std::exchange(separator, ", ") << value.value_or(NAN);
      }
      line << ']';
    };
    list("lr", optimizer.rates);
    list("mom", optimizer.momenta);
  }
  return line.str();
}

}  // namespace

Reporter::Reporter(const config::Settings& settings, Monitors monitors, LogSink log)
    : steps_per_print_(settings.monitors.steps_per_print),
      scales_loss_(settings.precision.weights == config::Dtype::fp16 ||
                   settings.precision.loss_scale.dynamic),
      monitors_(std::move(monitors)),
      log_(std::move(log)) {}

void Reporter::report(const StepMetrics& metrics) {
  if (steps_per_print_ > 0 && metrics.global_steps % steps_per_print_ == 0) {
    log_(LogLevel::info, progress_line(metrics));
  }
  std::vector<Measurement> measurements;
  const auto add = [&](const std::string& name, double value) {
    measurements.push_back(
        {"Train/Samples/" + name, value, metrics.global_samples, metrics.global_steps});
  };
  if (metrics.loss) add("train_loss", *metrics.loss);
  for (const OptimizerMetrics& each : metrics.optimizers) {
    if (!each.rates.empty() && each.rates.front()) add("lr" + suffix_of(each), *each.rates.front());
    add("grad_norm" + suffix_of(each), each.grad_norm);
  }
  if (scales_loss_) add("loss_scale", metrics.loss_scale);
  if (const std::optional<PhaseTimes>& times = metrics.times) {
    std::ostringstream line;
    line << "time (ms)" << std::fixed << std::setprecision(2);
    const auto put = [&](const char* label, const std::string& name, double milliseconds) {
      line << " | " << label << ": " << milliseconds;
      add("elapsed_time_ms_" + name, milliseconds);
    };
    put("fwd", "forward", times->forward);
    put("bwd", "backward", times->backward);
    put("bwd_inner", "backward_inner", times->autograd);
    put("bwd_allreduce", "backward_allreduce", times->backward - times->autograd);
    put("step", "step", times->step);
    log_(LogLevel::info, line.str());
  }
  monitors_.write(measurements);
}

void Reporter::record(const Measurement& measurement) {
  const std::string& name = measurement.name;
  if (name.empty() || !files::is_utf8(name)) {
    throw UsageError("Engine::record: the name " + files::excerpt(name) +
                     " is empty or not UTF-8; give one like \"Eval/loss\"");
  }
  monitors_.write({&measurement, 1});
}

}  // namespace tessera::monitor
