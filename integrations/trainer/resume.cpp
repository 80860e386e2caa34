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
  const auto is_new = [&](const char* key, std::optional<double> value) {
    // A checkpoint without the first of these keys does not tell what its config stated.
    return value && saved.contains("trainer.decay_is_flag") && saved.get(key, -1.0) != *value;
  };
  const trainer::Stated stated = trainer::stated_by(arguments);
  if (saved.get("trainer.rate_is_flag", false) && !is_new("trainer.stated.rate", stated.rate) &&
      !is_new("trainer.stated.peak", stated.peak)) {
    adopt("--learning-rate", "trainer.learning_rate", arguments.learning_rate);
  }
  if (saved.get("trainer.decay_is_flag", false) && !is_new("trainer.stated.decay", stated.decay)) {
    adopt("--weight-decay", "trainer.weight_decay", arguments.weight_decay);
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
  if (arguments.resume) resumed = engine->load_checkpoint(folder->checkpoints());
  if (resumed && sampler) restore_position(resumed->client_state);
  saved_step = engine->global_steps();
  if (resumed) resumed_step = saved_step;
  begun = true;
}

void Trainer::Run::rewind_logs() {
  if (logs_rewound) return;
  std::optional<trainer::RunFolder::Lock> meanwhile;
  if (!lock) meanwhile.emplace(*folder);
  if (const auto earlier = folder->rewind(resumed_step)) {
    log(LogLevel::notice,
        c10::str("the logs of ",
                 resumed_step ? c10::str("the steps after ", *resumed_step) : "an earlier run",
                 " are now in ", earlier->string()));
  }
  logs_rewound = true;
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
        .set("trainer.decay_is_flag", decay_is_flag)
        .set("trainer.extra_steps", settled.extra_steps);
    const trainer::Stated stated = trainer::stated_by(asked);
    if (stated.rate) state.set("trainer.stated.rate", *stated.rate);
    if (stated.peak) state.set("trainer.stated.peak", *stated.peak);
    if (stated.decay) state.set("trainer.stated.decay", *stated.decay);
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
