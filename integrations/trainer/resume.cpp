// What a Trainer keeps in a checkpoint, and how it goes on from one.

#include "engine/trial.h"
#include "integrations/trainer/run.h"
#include "tessera/error.h"

namespace tessera {

void Trainer::Run::adopt_flags(const Config& saved) {
  const auto adopt = [&]<class T>(const char* flag, const char* key, std::optional<T>& value) {
    if (value || !saved.contains(key)) return;
    value = saved.get<T>(key);
    log(LogLevel::notice, c10::str("keeping the saved run's ", flag, " ", *value));
  };
  if (saved.get("trainer.rate_is_flag", false)) {
    adopt("--learning-rate", "trainer.learning_rate", arguments.learning_rate);
  }
  adopt("--warmup-steps", "trainer.warmup_steps", arguments.warmup_steps);
  // Without a schedule, the rate would stay wherever the warm-up had brought it.
  if (arguments.warmup_steps == 0 && saved.get("trainer.warmup_steps", int64_t{0}) > 0) {
    arguments.warmup_steps = 1;
  }
}

void Trainer::Run::begin() {
  if (begun) return;
  initialize();
  if (arguments.resume) {
    resumed = engine->load_checkpoint(folder->checkpoints(), {.tag = folder->resume_tag()});
  }
  if (resumed && sampler) {
    restore_hyperparameters(resumed->client_state);
    restore_position(resumed->client_state);
  }
  saved_step = engine->global_steps();
  if (writes()) trainer::JsonLines::cut(folder->evaluations(), resumed ? saved_step : -1);
  begun = true;
}

void Trainer::Run::restore_hyperparameters(const Config& saved) {
  const auto restore = [&](const char* flag, const char* key, auto field) {
    if (!saved.contains(key)) return;
    const double value = saved.get<double>(key);
    if ((asked.*field).value_or(value) != value) {
      throw UsageError(c10::str("the saved run had ", flag, " ", value, ", which resuming keeps; ",
                                "give the same, or start a new run from its weights"));
    }
    arguments.*field = value;
  };
  restore("--learning-rate", "trainer.learning_rate", &TrainerArguments::learning_rate);
  restore("--weight-decay", "trainer.weight_decay", &TrainerArguments::weight_decay);
  if (!settled.peak) return;
  // Where the checkpoint has no peak, another rate is the only sign of one.
  const double rate = *arguments.learning_rate;
  const double peak =
      saved.get("trainer.peak", rate == settled.learning_rate ? *settled.peak : rate);
  if (peak == *settled.peak) return;
  log(LogLevel::warning,
      c10::str("the saved run's rate peaked at ", peak, ", but the config's ", *settled.peak,
               " holds from now on; to keep it, set scheduler.params.warmup_max_lr to ", peak));
}

Config Trainer::Run::config_in_force() const {
  Config config = engine->config();
  if (arguments.learning_rate != settled.learning_rate &&
      settled.config.contains("optimizer.params.lr") && config.contains("optimizer")) {
    config.set("optimizer.params.lr", *arguments.learning_rate);
  }
  if (arguments.weight_decay != settled.weight_decay && config.contains("optimizer")) {
    config.set("optimizer.params.weight_decay", *arguments.weight_decay);
  }
  return config;
}

void Trainer::Run::restore_position(const Config& state) {
  trainer::require_saved(state, "trainer.seed", arguments.seed);
  const auto size = static_cast<int64_t>(options.training->size());
  const trainer::SavedRun saved{.state = state, .samples = engine->global_samples()};
  position = saved.position(size, arguments.shuffle);
  if (!saved.had_other_data(size, arguments.shuffle)) return;
  log(LogLevel::notice, "the saved run had other data, or another order; its epoch starts afresh");
}

std::filesystem::path Trainer::Run::save() {
  if (in_trial()) return {};
  if (!folder) throw UsageError("Trainer::save: there is no folder to save in; give --output");
  begin();
  Config state = options.client_state;
  if (sampler) {
    state.set("trainer.epoch", position.epoch)
        .set("trainer.samples", position.samples)
        .set("trainer.size", options.training->size())
        .set("trainer.seed", arguments.seed)
        .set("trainer.shuffle", arguments.shuffle)
        .set("trainer.drop_last", arguments.drop_last)
        .set("trainer.learning_rate", *arguments.learning_rate)
        .set("trainer.rate_is_flag", rate_is_flag)
        .set("trainer.weight_decay", *arguments.weight_decay)
        .set("trainer.extra_steps", settled.extra_steps);
    if (settled.peak) state.set("trainer.peak", *settled.peak);
    if (arguments.warmup_steps) state.set("trainer.warmup_steps", *arguments.warmup_steps);
  }
  std::filesystem::path path = engine->save_checkpoint(
      folder->checkpoints(), {.client_state = state,
                              .keep_last = static_cast<int>(arguments.keep_last),
                              .asynchronous = true});
  saved_step = engine->global_steps();
  tell(&TrainerCallback::on_save, path);
  return path;
}

}  // namespace tessera
