#include "tests/config/invariants.h"

#include <stdexcept>

#include "engine/config/check.h"
#include "tessera/error.h"

namespace tessera::config {
namespace {

void promise(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("broken promise: ") + what);
}

template <class Call>
auto unless_refused(Call call) -> std::optional<decltype(call())> {
  try {
    return call();
  } catch (const ConfigError&) {
    return std::nullopt;
  }
}

void exercise_settings(const Settings& settings, int ranks) {
  const BatchSettings& batch = settings.batch;
  promise(batch.micro > 0 && batch.accumulation > 0 &&
              batch.global == batch.micro * batch.accumulation * ranks,
          "the batch sizes fit");
  for (const OptimizerConfig& trainer : settings.optimizers) {
    if (!trainer.scheduler) continue;
    // Nothing to compare with, but a division by zero or an index out of range would show.
    const auto& schedule = std::get<Schedule>(trainer.scheduler->algorithm);
    for (const int64_t applied : {0, 1, 2, 3, 1 << 30}) {
      rate(schedule, applied, {.index = 2, .base = 1, .current = 1});
      momentum(schedule, applied, 2);
    }
  }
}

}  // namespace

Verdict exercise(std::string_view bytes) {
  const auto config = unless_refused([&] { return Config::from_string(bytes); });
  if (!config) return Verdict::unreadable;
  const std::string json = config->to_json();
  const auto reread = unless_refused([&] { return Config::from_string(json); });
  promise(reread && reread->to_json() == json && differences(*config, *reread).empty(),
          "to_json reads back as the same config");

  constexpr int kRanks = 2;
  const auto checked =
      unless_refused([&] { return check(*config, {.ranks = kRanks, .parameters = 1000}); });
  const auto resolved = unless_refused([&] { return resolve(*config, {.world_size = kRanks}); });
  promise(checked || !resolved, "check accepts what training accepts");
  if (!checked) return Verdict::refused;
  const auto again =
      unless_refused([&] { return check(checked->resolved.config, {.ranks = kRanks}); });
  promise(again && differences(again->resolved.config, checked->resolved.config).empty(),
          "a resolved config resolves to itself");
  if (resolved) exercise_settings(resolved->settings, kRanks);
  return Verdict::accepted;
}

}  // namespace tessera::config
