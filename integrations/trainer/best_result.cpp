#include "integrations/trainer/best_result.h"

#include <c10/util/StringUtil.h>

#include <cmath>

#include "engine/checkpoint/reader.h"
#include "tessera/error.h"

namespace tessera::trainer {

BestResult::BestResult(const TrainerArguments& arguments, size_t evaluation_samples,
                       const RunFolder* folder)
    : samples_(static_cast<int64_t>(evaluation_samples)),
      patience_(arguments.patience.value_or(0)),
      min_delta_(arguments.min_delta.value_or(0)) {
  if (!arguments.best_metric && patience_ == 0) return;
  const std::string given = arguments.best_metric.value_or("loss");
  const bool has_direction = given.starts_with("min:") || given.starts_with("max:");
  metric_ = has_direction ? given.substr(4) : given;
  if (given.starts_with("max:")) sign_ = 1;
  if (metric_.empty() || (!has_direction && given != "loss")) {
    throw UsageError("--best-metric is " + files::excerpt(given) +
                     "; give loss, or a name with its direction, as in max:accuracy or min:error");
  }
  if (samples_ == 0) {
    throw UsageError("--best-metric and --patience have no data to evaluate on; give some");
  }
  if (patience_ > 0 && !arguments.eval_every && !arguments.epochs) {
    throw UsageError("--patience counts evaluations; give --eval-every or --epochs");
  }
  if (folder != nullptr) read_best(*folder);
}

void BestResult::read_best(const RunFolder& folder) {
  if (!folder.resumes() || checkpoints::is_missing(folder.best() / checkpoints::kManifest)) return;
  const Config state = checkpoints::Reader(folder.best()).client_state();
  if (!is_comparable(state)) {
    throw UsageError(folder.best().string() + " was chosen by another metric, or on other data; " +
                     "resume with the same, or move that folder away");
  }
  best_ = {state.get<int64_t>("trainer.best.step"), state.get<double>("trainer.best.value"),
           folder.best()};
}

bool BestResult::is_comparable(const Config& state) const {
  return state.get("trainer.best.metric", "") == criterion() &&
         state.get("trainer.best.samples", int64_t{0}) == samples_;
}

bool BestResult::judge(int64_t step, const Metrics& metrics, bool scheduled) {
  if (!is_active()) return false;
  if (!metrics.contains(metric_)) {
    std::string names;
    for (const auto& [name, value] : metrics) names += (names.empty() ? "" : ", ") + name;
    throw UsageError("--best-metric names " + files::excerpt(metric_) + "; the evaluation has " +
                     names);
  }
  const double value = metrics.at(metric_);
  const auto beats = [&](std::optional<double> other, double margin) {
    return std::isfinite(value) && (!other || sign_ * (value - *other) > margin);
  };
  if (scheduled) {
    misses_ = beats(last_improvement_, min_delta_) ? 0 : misses_ + 1;
    if (misses_ == 0) last_improvement_ = value;
  }
  if (!beats(best_ ? std::optional(best_->value) : std::nullopt, 0)) return false;
  best_ = {step, value};
  return true;
}

std::string BestResult::describe_stop() const {
  return c10::str("training ends, since the last ", misses_, " evaluations have not improved the ",
                  metric_, "; to go on, resume with a larger --patience");
}

void BestResult::save(Config& state) const {
  if (!is_active()) return;
  state.set("trainer.best.metric", criterion())
      .set("trainer.best.samples", samples_)
      .set("trainer.best.misses", misses_);
  if (patience_ > 0) state.set("trainer.best.patience", patience_);
  if (min_delta_ > 0) state.set("trainer.best.min_delta", min_delta_);
  if (last_improvement_) state.set("trainer.best.last_improvement", *last_improvement_);
  if (best_) state.set("trainer.best.step", best_->step).set("trainer.best.value", best_->value);
}

void BestResult::load(const Config& state) {
  if (!is_active() || !is_comparable(state)) return;
  misses_ = state.get<int64_t>("trainer.best.misses");
  if (const char* key = "trainer.best.last_improvement"; state.contains(key)) {
    last_improvement_ = state.get<double>(key);
  }
}

}  // namespace tessera::trainer
