#include "engine/step/grad_scaler.h"

#include <algorithm>
#include <limits>

#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"
#include "tessera/error.h"

namespace tessera {
namespace {

double saved_scale(const checkpoints::LoadPlan& plan, const checkpoints::Json& saved) {
  const double scale = plan.amount(saved, "scale");
  if (scale == 0) plan.refuse_manifest("has the impossible scale 0");
  return scale;
}

}  // namespace

GradScaler::GradScaler(const config::PrecisionSettings& precision, LogSink log)
    : settings_(precision.loss_scale),
      max_skipped_steps_(precision.max_skipped_steps),
      log_(std::move(log)),
      scale_(settings_.initial),
      hysteresis_(settings_.hysteresis) {}

void GradScaler::after_applied_update() {
  skipped_in_a_row_ = 0;
  if (!settings_.dynamic) return;
  if (settings_.consecutive_hysteresis) hysteresis_ = settings_.hysteresis;
  // DeepSpeed's first window after an overflow is one update longer than the others.
  const int64_t counted = ++clean_updates_ - (settings_.grad_scaler ? 0 : 1);
  if (counted == 0 || counted % settings_.window != 0) return;
  hysteresis_ = settings_.hysteresis;
  if (2 * scale_ <= std::numeric_limits<float>::max()) scale_ *= 2;
}

bool GradScaler::back_off() {
  if (!settings_.dynamic) return true;
  clean_updates_ = 0;
  if (settings_.grad_scaler) {
    scale_ /= 2;
  } else if (hysteresis_ > 1) {
    --hysteresis_;
  } else if (scale_ > settings_.minimum) {
    scale_ = std::max(scale_ / 2, settings_.minimum);
  } else {
    return false;
  }
  return true;
}

void GradScaler::after_skipped_update(int64_t step, const std::optional<std::string>& overflow) {
  ++skipped_steps_;
  if (!overflow) return;
  const double before = scale_;
  const bool can_go_on = back_off();
  const std::string cause =
      c10::str("step ", step, ": the gradient of \"", *overflow, "\" is not finite");
  if (++skipped_in_a_row_ >= max_skipped_steps_ || !can_go_on) {
    throw DivergenceError(c10::str(
        cause,
        can_go_on ? c10::str(", and ", skipped_in_a_row_, " updates in a row were skipped, which ",
                             "is tessera.max_skipped_steps")
                  : c10::str(" even at the least loss scale, ", scale_),
        "; check the data and the loss, lower the rate, or train in a wider dtype"));
  }
  log_(settings_.dynamic ? LogLevel::notice : LogLevel::warning,
       cause + ", so the update is skipped" +
           (scale_ != before ? c10::str(" and the loss scale falls to ", scale_) : ""));
}

void GradScaler::save(checkpoints::SavePlan& plan, const SaveOptions& /*options*/) {
  plan.common["counters"]["skipped_steps"] = skipped_steps_;
  plan.common["counters"]["skipped_in_a_row"] = skipped_in_a_row_;
  plan.common["loss_scale"] = {{"dynamic", settings_.dynamic},
                               {"scale", scale_},
                               {"credit", hysteresis_},
                               {"clean_updates", clean_updates_}};
}

void GradScaler::plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                           const LoadOptions& options) {
  if (options.load_module_only) return;
  const checkpoints::Json& counters = reader.manifest().at("counters");
  const int64_t steps = plan.count(counters, "global_steps");
  plan.assign_later(skipped_steps_, plan.count(counters, "skipped_steps", 0, steps));
  plan.assign_later(skipped_in_a_row_, plan.count(counters, "skipped_in_a_row", 0, steps));
  const checkpoints::Json& saved = reader.manifest().at("loss_scale");
  if (!saved.at("dynamic") || !settings_.dynamic) return;
  plan.assign_later(scale_, saved_scale(plan, saved));
  plan.assign_later(hysteresis_, plan.count(saved, "credit", 0, INT64_MAX));
  plan.assign_later(clean_updates_, plan.count(saved, "clean_updates"));
}

double GradScaler::rescaling_on_load(const checkpoints::LoadPlan& plan,
                                     const checkpoints::Reader& reader) const {
  const checkpoints::Json& saved = reader.manifest().at("loss_scale");
  return saved.at("dynamic") && settings_.dynamic ? 1 : saved_scale(plan, saved) / scale_;
}

}  // namespace tessera
