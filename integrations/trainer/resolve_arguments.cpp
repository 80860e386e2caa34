#include "integrations/trainer/resolve_arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/config/resolve.h"
#include "integrations/flags.h"
#include "tessera/error.h"

namespace tessera::trainer {
namespace {

constexpr double kDefaultRate = 6e-4;
constexpr int64_t kDefaultMicroBatch = 8;
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

constexpr const char* kGlobalKey = "train_batch_size";
constexpr const char* kMicroKey = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulationKey = "gradient_accumulation_steps";
constexpr const char* kRateKey = "optimizer.params.lr";
constexpr const char* kDecayKey = "optimizer.params.weight_decay";
constexpr const char* kPeakKey = "scheduler.params.warmup_max_lr";
constexpr const char* kWarmupKey = "scheduler.params.warmup_num_steps";
constexpr const char* kTotalKey = "scheduler.params.total_num_steps";

/// Empty where the key is absent, "auto" or malformed. Resolving the config reports the last.
template <class T>
std::optional<T> value_at(const Config& config, std::string_view path) {
  try {
    return config.get<T>(path);
  } catch (const ConfigError&) {
    return {};
  }
}

std::optional<double> rate_in(const Config& config) {
  const std::optional<double> rate = value_at<double>(config, kRateKey);
  return rate ? rate : value_at<double>(config, kPeakKey);
}

template <class T>
std::string shown(const T& value) {
  return nlohmann::json(value).dump();
}

void check_arguments(const TrainerArguments& given) {
  const auto count = [](const std::string& flag, std::optional<int64_t> value, int64_t least) {
    if (value) require_range(flag, *value, least, kMaxCount);
  };
  count("--steps", given.steps, 1);
  count("--epochs", given.epochs, 1);
  count("--batch-size", given.batch_size, 1);
  count("--micro-batch-size", given.micro_batch_size, 1);
  count("--accumulation-steps", given.accumulation_steps, 1);
  count("--warmup-steps", given.warmup_steps, 0);
  count("--eval-every", given.eval_every, 1);
  count("--eval-batch-size", given.eval_batch_size, 1);
  count("--save-every", given.save_every, 1);
  count("--patience", given.patience, 0);
  count("--keep-last", given.keep_last, 0);
  const auto real = [](const std::string& flag, std::optional<double> value) {
    if (!value || (std::isfinite(*value) && *value >= 0)) return;
    throw UsageError(flag + " must be a finite number, and not negative");
  };
  real("--learning-rate", given.learning_rate);
  real("--weight-decay", given.weight_decay);
  real("--min-delta", given.min_delta);
  real("--gradient-clipping", given.gradient_clipping);
  if (given.output.empty() && (given.save_every || given.resume)) {
    throw UsageError("--save-every and --resume need a folder for the checkpoints; give --output");
  }
}

/// Writes arguments and defaults into the config, and tells of what they replace.
class Merge {
 public:
  Merge(const TrainerArguments& given, ResolvedArguments& resolved)
      : given_(given), config_(resolved.config), notices_(resolved.notices) {}

  void assignments() {
    for (const std::string& assignment : given_.assignments) {
      const std::string path = assignment.substr(0, assignment.find('='));
      const Config before = config_;
      config_.assign(assignment);
      const bool replaces = before.contains(path) &&
                            value_at<std::string>(before, path) != "auto" &&
                            !config::differences(before, config_).empty();
      if (replaces) notices_.push_back("--set overrides the config's " + path);
    }
  }

  void batch_sizes() {
    put("--batch-size", kGlobalKey, given_.batch_size);
    put("--micro-batch-size", kMicroKey, given_.micro_batch_size);
    put("--accumulation-steps", kAccumulationKey, given_.accumulation_steps);
    if (value_at<double>(config_, kGlobalKey) || value_at<double>(config_, kMicroKey)) return;
    if (!config_.contains(kMicroKey)) config_.set(kMicroKey, "auto");
    fill(kMicroKey, kDefaultMicroBatch);
  }

  /// Any two batch sizes decide the third, so one that no argument gives may have to give way.
  void make_batch_fit(int ranks) {
    if (!given_.batch_size && !given_.micro_batch_size && !given_.accumulation_steps) return;
    const auto size = [&](const char* key) { return value_at<double>(config_, key).value_or(0); };
    const auto fits = [&] {
      const double micro = size(kMicroKey);
      const double accumulation = size(kAccumulationKey);
      const double known = std::max(micro, 1.0) * std::max(accumulation, 1.0) * ranks;
      const double global = size(kGlobalKey);
      return global == 0 ||
             (micro * accumulation > 0 ? global == known : std::fmod(global, known) == 0);
    };
    // The global batch changes the maths, so only the two others together overrule it.
    const std::array<std::pair<const char*, bool>, 3> keys = {
        {{kAccumulationKey, !given_.accumulation_steps},
         {kMicroKey, !given_.micro_batch_size},
         {kGlobalKey, !given_.batch_size && given_.micro_batch_size && given_.accumulation_steps}}};
    for (const auto& [key, yields] : keys) {
      if (!yields || size(key) == 0 || fits()) continue;
      config_.assign(std::string(key) + "=null");
      notices_.emplace_back(key).append(" does not fit the arguments, and is derived anew");
    }
  }

  void precision() {
    for (const auto& [key, which] :
         {std::pair("fp16.enabled", Precision::fp16), std::pair("bf16.enabled", Precision::bf16)}) {
      const bool wanted = given_.precision == which;
      if (given_.precision && (wanted || config_.contains(key))) {
        put("--precision", key, std::optional(wanted));
      }
      fill(key, false);
    }
  }

  /// The defaults are those of Hugging Face's Trainer, but for the rate.
  void optimizer() {
    put("--gradient-clipping", "gradient_clipping", given_.gradient_clipping);
    put("--learning-rate", kRateKey, given_.learning_rate);
    put("--weight-decay", kDecayKey, given_.weight_decay);
    const double rate = rate_to_fill();
    if (!config_.contains("optimizer.type") && !config_.contains(kRateKey)) {
      config_.set(kRateKey, rate);
    }
    fill("gradient_clipping", 1.0);
    fill(kRateKey, rate);
    fill("optimizer.params.betas", std::vector<double>{0.9, 0.999});
    fill("optimizer.params.eps", 1e-8);
    fill(kDecayKey, 0.0);
  }

  void scheduler(int64_t total_steps) {
    const std::string type = value_at<std::string>(config_, "scheduler.type").value_or("");
    if (type.starts_with("Warmup") || config_.contains(kWarmupKey)) {
      // DeepSpeed's schedules have no way to say none.
      put("--warmup-steps", kWarmupKey, given_.warmup_steps == 0 ? 1 : given_.warmup_steps);
    } else if (given_.warmup_steps && !type.empty()) {
      notices_.push_back("--warmup-steps has no effect on the config's scheduler, " + type);
    }
    if (config_.contains(kPeakKey)) put("--learning-rate", kPeakKey, given_.learning_rate);
    if (given_.learning_rate && (type == "OneCycle" || type == "LRRangeTest")) {
      notices_.push_back("--learning-rate has no effect, since " + type + " has rates of its own");
    }
    if ((type == "WarmupDecayLR" || type == "WarmupCosineLR") && !config_.contains(kTotalKey)) {
      config_.set(kTotalKey, "auto");
    }
    fill("scheduler.params.warmup_min_lr", 0.0);
    fill(kPeakKey, rate_to_fill());
    fill(kWarmupKey, (total_steps + 9) / 10);
    fill(kTotalKey, total_steps);
  }

  void report() {
    if (!filled_.empty()) notices_.push_back("filled \"auto\": " + filled_);
  }

 private:
  double rate_to_fill() const { return rate_in(config_).value_or(kDefaultRate); }

  template <class T>
  void put(const std::string& flag, const std::string& path, const std::optional<T>& value) {
    if (!value) return;
    if (const std::optional<T> before = value_at<T>(config_, path); before && before != value) {
      notices_.push_back(flag + " overrides the config's " + path + ": " + shown(*value) +
                         " instead of " + shown(*before));
    }
    config_.set(path, *value);
  }

  template <class T>
  void fill(const std::string& path, const T& value) {
    const std::string before = config_.to_json();
    if (config_.fill_auto(path, value).to_json() == before) return;
    filled_ += (filled_.empty() ? "" : ", ") + path + "=" + shown(value);
  }

  const TrainerArguments& given_;
  Config& config_;
  std::vector<std::string>& notices_;
  std::string filled_;
};

int64_t steps_for(int64_t samples, const TrainerArguments& given, int64_t batch) {
  return std::min(given.drop_last || samples <= 0 ? samples / batch : (samples - 1) / batch + 1,
                  kMaxCount);
}

/// A batch that the program changed as it went counts as the config's, as in an unbroken run.
int64_t count_extra_steps(const TrainerArguments& given, int64_t samples, int64_t batch,
                          const SavedRun& saved) {
  if (samples == 0) return 0;
  const bool same_steps = saved.batch == batch &&
                          saved.state.get("trainer.drop_last", !given.drop_last) == given.drop_last;
  if ((same_steps || !saved.batch) && !saved.had_other_data(samples, given.shuffle)) {
    return saved.state.get("trainer.extra_steps", int64_t{0});
  }
  const auto [epoch, taken] = saved.position(samples, given.shuffle);
  const int64_t to_end_of_epoch = saved.steps + steps_for(samples - taken, given, batch);
  return to_end_of_epoch - (std::min(epoch, kMaxCount) + 1) * steps_for(samples, given, batch);
}

int64_t count_steps(const TrainerArguments& given, int64_t samples, int64_t batch, int64_t extra) {
  if (samples == 0) return given.steps.value_or(1);
  const int64_t per_epoch = steps_for(samples, given, batch);
  if (per_epoch == 0) {
    throw UsageError("--drop-last leaves none of the " + shown(samples) + " samples, since a " +
                     "step takes " + shown(batch) + "; leave it out, or choose a smaller batch");
  }
  if (given.steps && !given.epochs) return *given.steps;
  return std::clamp<int64_t>(per_epoch * given.epochs.value_or(1) + extra, 1,
                             given.steps.value_or(kMaxCount));
}

/// The config's, or else the one that its type of optimizer has by default.
double rate_in_force(Config config, int ranks) {
  if (const std::optional<double> rate = rate_in(config)) return *rate;
  config.assign("scheduler=null").assign("tessera.optimizers=null");
  try {
    return rate_in(config::resolve(config, {.world_size = ranks}).config).value_or(kDefaultRate);
  } catch (const ConfigError&) {
    return kDefaultRate;  // `initialize` knows more types, and reports what is wrong.
  }
}

ResolvedArguments merge_all(const TrainerArguments& arguments, size_t samples, int ranks,
                            const std::optional<SavedRun>& saved) {
  ResolvedArguments resolved{.config = arguments.config};
  Merge merge(arguments, resolved);
  merge.assignments();
  merge.batch_sizes();
  merge.make_batch_fit(ranks);
  merge.precision();
  merge.optimizer();
  // These sections may have types that only `initialize` knows, and "auto"s that wait for the
  // steps.
  Config rest = resolved.config;
  for (const char* section : {"optimizer=null", "scheduler=null", "tessera.optimizers=null"}) {
    rest.assign(section);
  }
  resolved.settings = config::resolve(rest, {.world_size = ranks}).settings;
  const auto size = static_cast<int64_t>(samples);
  const int64_t batch = resolved.settings.batch.global;
  if (saved) resolved.extra_steps = count_extra_steps(arguments, size, batch, *saved);
  resolved.total_steps = count_steps(arguments, size, batch, resolved.extra_steps);
  merge.scheduler(resolved.total_steps);
  merge.report();
  resolved.learning_rate = rate_in_force(resolved.config, ranks);
  resolved.weight_decay = value_at<double>(resolved.config, kDecayKey).value_or(0);
  return resolved;
}

}  // namespace

void ResolvedArguments::supply_optimizer() {
  config.set("optimizer.type", "AdamW");
  notices.emplace_back("the config names no optimizer; using AdamW");
}

ResolvedArguments resolve_arguments(const TrainerArguments& arguments, size_t samples, int ranks,
                                    const std::optional<SavedRun>& saved) {
  check_arguments(arguments);
  ResolvedArguments resolved = merge_all(arguments, samples, ranks, saved);
  if (!saved) return resolved;
  // The engine would take a default that differs from the saved run's value for a change.
  TrainerArguments resuming = arguments;
  std::vector<std::string> notices;
  const auto keep = [&](const std::string& path, const char* key, double by_default) {
    const double value = value_at<double>(saved->state, key).value_or(by_default);
    if (value == by_default) return;
    resuming.assignments.push_back(path + "=" + shown(value));
    notices.push_back("keeping the saved run's " + path + " " + shown(value));
  };
  const ConfiguredValues configured = configured_values(arguments);
  if (!arguments.learning_rate && !configured.learning_rate && !configured.warmup_max_lr) {
    keep(kRateKey, "trainer.learning_rate", resolved.learning_rate);
  }
  if (!arguments.weight_decay && !configured.weight_decay) {
    keep(kDecayKey, "trainer.weight_decay", resolved.weight_decay);
  }
  if (notices.empty()) return resolved;
  resolved = merge_all(resuming, samples, ranks, saved);
  resolved.notices.insert(resolved.notices.begin(), notices.begin(), notices.end());
  return resolved;
}

ConfiguredValues configured_values(const TrainerArguments& arguments) {
  Config config = arguments.config;
  for (const std::string& assignment : arguments.assignments) config.assign(assignment);
  return {.learning_rate = value_at<double>(config, kRateKey),
          .warmup_max_lr = value_at<double>(config, kPeakKey),
          .weight_decay = value_at<double>(config, kDecayKey)};
}

}  // namespace tessera::trainer
