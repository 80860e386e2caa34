#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

// The built-in schedules, as pure functions of the number of applied updates.
namespace tessera::config {

/// One value for all groups, or one for each. Groups past the end of a list take its last.
using PerGroup = std::variant<double, std::vector<double>>;

// DeepSpeed's schedules. The config reference explains their parameters.

struct Ramp {
  int64_t steps = 2;
  bool linear = false;  ///< Otherwise logarithmic.
};

/// WarmupLR, and with `total_steps` WarmupDecayLR.
struct Warmup {
  Ramp ramp;
  PerGroup low;
  std::optional<PerGroup> peak;
  std::optional<int64_t> total_steps;
};

struct WarmupCosine {
  Ramp ramp;
  int64_t total_steps = 0;
  double start_ratio = 0;
  double end_ratio = 0;
};

struct RangeTest {
  PerGroup low;
  int64_t step_size = 1;
  double step_rate = 0;
  bool staircase = false;
};

struct OneCycle {
  struct Leg {
    double steps = 1;
    int64_t stairs = 0;
  };
  struct Range {
    PerGroup low;
    PerGroup high;
    double decay_rate = 0;
  };
  Leg up;
  Leg down;
  double decay_steps = 0;
  Range rate;
  std::optional<Range> momentum;
};

// torch's schedules, which multiply the current rate.

/// StepLR, and with a period of 1 ExponentialLR.
struct PeriodicDecay {
  int64_t period = 1;
  double gamma = 1;
};

struct MilestoneDecay {
  std::vector<int64_t> milestones;
  double gamma = 1;
};

struct LinearFactor {
  double start = 1;
  double end = 1;
  int64_t steps = 0;
};

struct ConstantFactor {
  double factor = 1;
  int64_t steps = 0;
};

struct CosineAnnealing {
  int64_t half_period = 1;
  double low = 0;
};

struct Schedule {
  std::variant<PeriodicDecay, MilestoneDecay, LinearFactor, ConstantFactor, CosineAnnealing, Warmup,
               WarmupCosine, RangeTest, OneCycle>
      shape;
  int64_t head_start = 0;                  ///< Updates that count as applied before the first.
  std::optional<size_t> list_length = {};  ///< How many groups its lists describe, if it has any.
};

/// One parameter group, as a schedule sees it.
struct ScheduledGroup {
  size_t index = 0;    ///< Its place in a parameter that lists one value per group.
  double base = 0;     ///< Its rate before any schedule, `lr_mult` included.
  double lr_mult = 1;  ///< Also applies where the schedule names a rate outright.
  /// Its rate in the previous update, which torch's chainable schedules multiply; `base` at first.
  double current = 0;
  /// `base` over the optimizer's rate, apart from `lr_mult`. It scales a peak that is named for all
  /// groups. Where it is infinite, as the optimizer's rate is 0, the group peaks at `base`.
  double ratio = 1;
};

struct RateRange {
  double floor = 0;
  double peak = 0;
};

/// What the group's rate runs between, if the schedule names one peak for all groups.
std::optional<RateRange> named_range(const Schedule& schedule, const ScheduledGroup& group);

/// Whether each rate builds on the one before, as in torch's schedules.
bool chains(const Schedule& schedule);

/// The group's rate in the update that follows `applied` updates. Call it once for each count,
/// from 0: torch's schedules build on `group.current`.
double rate(const Schedule& schedule, int64_t applied, const ScheduledGroup& group);

/// Its first beta in that update, if the schedule cycles it.
std::optional<double> momentum(const Schedule& schedule, int64_t applied, size_t group_index);

}  // namespace tessera::config
