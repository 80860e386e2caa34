#include "integrations/trainer/run_arguments.h"

#include <c10/util/StringUtil.h>

namespace tessera::trainer {
namespace {

void adopt_saved_flags(TrainerArguments& arguments, const Config& saved, const LogSink& log) {
  const auto adopt = [&]<class T>(const char* flag, const char* key, std::optional<T>& value) {
    if (value || !saved.contains(key)) return;
    value = saved.get<T>(key);
    log(LogLevel::notice, c10::str("keeping the saved run's ", flag, " ", *value));
  };
  const auto is_new = [&](const char* key, std::optional<double> value) {
    // A checkpoint without the first of these keys does not tell what its config stated.
    return value && saved.contains("trainer.decay_is_flag") && saved.get(key, -1.0) != *value;
  };
  const ConfiguredValues configured = configured_values(arguments);
  if (saved.get("trainer.rate_is_flag", false) &&
      !is_new("trainer.stated.rate", configured.learning_rate) &&
      !is_new("trainer.stated.peak", configured.warmup_max_lr)) {
    adopt("--learning-rate", "trainer.learning_rate", arguments.learning_rate);
  }
  if (saved.get("trainer.decay_is_flag", false) &&
      !is_new("trainer.stated.decay", configured.weight_decay)) {
    adopt("--weight-decay", "trainer.weight_decay", arguments.weight_decay);
  }
  adopt("--warmup-steps", "trainer.warmup_steps", arguments.warmup_steps);
  adopt("--best-metric", "trainer.best.metric", arguments.best_metric);
  adopt("--patience", "trainer.best.patience", arguments.patience);
  adopt("--min-delta", "trainer.best.min_delta", arguments.min_delta);
  // Without a schedule, the rate would stay wherever the warm-up had brought it.
  if (arguments.warmup_steps == 0 && saved.get("trainer.warmup_steps", int64_t{0}) > 0) {
    arguments.warmup_steps = 1;
  }
}

}  // namespace

RunArguments::RunArguments(const TrainerArguments& given, size_t samples, int ranks,
                           const std::optional<SavedRun>& saved, const LogSink& log)
    : given_(given), effective_(given) {
  if (!effective_.steps && !effective_.epochs) effective_.epochs = 1;
  if (saved) adopt_saved_flags(effective_, saved->state, log);
  rate_is_flag_ = effective_.learning_rate.has_value();
  decay_is_flag_ = effective_.weight_decay.has_value();
  resolved_ = resolve_arguments(effective_, samples, ranks, saved);
  effective_.learning_rate = resolved_.learning_rate;
  effective_.weight_decay = resolved_.weight_decay;
}

void RunArguments::save(Config& state) const {
  state.set("trainer.learning_rate", resolved_.learning_rate)
      .set("trainer.rate_is_flag", rate_is_flag_)
      .set("trainer.weight_decay", resolved_.weight_decay)
      .set("trainer.decay_is_flag", decay_is_flag_)
      .set("trainer.extra_steps", resolved_.extra_steps);
  const auto add = [&](const char* key, const auto& value) {
    if (value) state.set(key, *value);
  };
  const ConfiguredValues configured = configured_values(given_);
  add("trainer.stated.rate", configured.learning_rate);
  add("trainer.stated.peak", configured.warmup_max_lr);
  add("trainer.stated.decay", configured.weight_decay);
  add("trainer.warmup_steps", effective_.warmup_steps);
}

}  // namespace tessera::trainer
