#include "engine/config/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

// Here `n` counts the applied updates. DeepSpeed's warm-up schedules run one behind: their own
// counter is n - 1, so the first two updates share a rate.
namespace tessera::config {
namespace {

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }
double between(double from, double to, double share) { return from + (to - from) * share; }
/// From 1 at x = 0 to 0 at x = 1.
double half_cosine(double x) { return (1 + std::cos(std::numbers::pi * x)) / 2; }

double of_group(const PerGroup& values, size_t index) {
  const auto* list = std::get_if<std::vector<double>>(&values);
  return list != nullptr ? list->at(std::min(index, list->size() - 1)) : std::get<double>(values);
}

double named_rate(const PerGroup& values, const ScheduledGroup& group) {
  return of_group(values, group.index) * group.lr_mult;
}

double named_peak(const PerGroup& values, const ScheduledGroup& group) {
  if (!std::holds_alternative<double>(values)) return named_rate(values, group);
  return std::isinf(group.ratio) ? group.base : named_rate(values, group) * group.ratio;
}

/// How far the ramp has risen, from 0 to 1; nothing once it is over.
std::optional<double> ramp_share(const Ramp& ramp, int64_t n) {
  if (n > ramp.steps) return std::nullopt;
  if (n <= 1) return 0;
  return ramp.linear ? ratio(n - 1, ramp.steps) : std::log(n) / std::log(ramp.steps);
}

int64_t steps_after(const Ramp& ramp, int64_t total) {
  return std::max<int64_t>(1, total - ramp.steps);
}

double rate_of(const Warmup& s, int64_t n, const ScheduledGroup& group) {
  double share = 1;
  if (const auto rising = ramp_share(s.ramp, n)) {
    share = *rising;
  } else if (s.total_steps) {
    share = std::max(0.0, ratio(*s.total_steps - (n - 1), steps_after(s.ramp, *s.total_steps)));
  }
  return between(named_rate(s.low, group), s.peak ? named_peak(*s.peak, group) : group.base, share);
}

double rate_of(const WarmupCosine& s, int64_t n, const ScheduledGroup& group) {
  const auto share = ramp_share(s.ramp, n);
  if (share) return group.base * between(s.start_ratio, 1, *share);
  const double progress = ratio(n - s.ramp.steps, steps_after(s.ramp, s.total_steps));
  return group.base * between(s.end_ratio, 1, half_cosine(std::min(1.0, progress)));
}

double rate_of(const RangeTest& s, int64_t n, const ScheduledGroup& group) {
  const double intervals = ratio(n, s.step_size);
  return named_rate(s.low, group) *
         (1 + s.step_rate * (s.staircase ? std::floor(intervals) : intervals));
}

/// 0 at both ends of the cycle and after it, 1 at its peak.
double cycle_height(const OneCycle& s, int64_t n) {
  const auto done = static_cast<double>(n);
  const double left = s.up.steps + s.down.steps - done;
  if (left <= 0) return 0;
  const bool rising = done <= s.up.steps;
  const OneCycle::Leg& leg = rising ? s.up : s.down;
  const double position = rising ? done : left;
  const auto stairs = static_cast<double>(leg.stairs);
  return stairs > 0 ? std::floor(position * stairs / leg.steps) / stairs : position / leg.steps;
}

/// 1 within the cycle, and growing after it.
double cycle_decay(const OneCycle& s, const OneCycle::Range& range, int64_t n) {
  const double past = static_cast<double>(n) - s.up.steps - s.down.steps;
  return past > 0 && s.decay_steps > 0 ? 1 + range.decay_rate * past / s.decay_steps : 1;
}

double rate_of(const OneCycle& s, int64_t n, const ScheduledGroup& group) {
  return between(named_rate(s.rate.low, group), named_peak(s.rate.high, group),
                 cycle_height(s, n)) /
         cycle_decay(s, s.rate, n);
}

double rate_of(const PeriodicDecay& s, int64_t n, const ScheduledGroup& group) {
  return n > 0 && n % s.period == 0 ? group.current * s.gamma : group.current;
}

double rate_of(const MilestoneDecay& s, int64_t n, const ScheduledGroup& group) {
  return group.current * std::pow(s.gamma, std::count(s.milestones.begin(), s.milestones.end(), n));
}

double rate_of(const LinearFactor& s, int64_t n, const ScheduledGroup& group) {
  if (n == 0) return group.current * s.start;
  if (n > s.steps) return group.current;
  return group.current * between(s.start, s.end, ratio(n, s.steps)) /
         between(s.start, s.end, ratio(n - 1, s.steps));
}

double rate_of(const ConstantFactor& s, int64_t n, const ScheduledGroup& group) {
  if (n == 0) return group.current * s.factor;
  return n == s.steps ? group.current / s.factor : group.current;
}

double rate_of(const CosineAnnealing& s, int64_t n, const ScheduledGroup& group) {
  if (n == 0) return group.current;
  const double low = s.low * group.lr_mult;
  const double now = half_cosine(ratio(n, s.half_period));
  // At the bottom of the wave there is no height to multiply, so it restarts from the base rate.
  const bool at_bottom = (n - 1) % s.half_period == 0 && (n - 1) / s.half_period % 2 == 1;
  if (at_bottom) return group.current + (group.base - low) * now;
  return between(low, group.current, now / half_cosine(ratio(n - 1, s.half_period)));
}

}  // namespace

double rate(const Schedule& schedule, int64_t applied, const ScheduledGroup& group) {
  return std::visit(
      [&](const auto& shape) { return rate_of(shape, applied + schedule.head_start, group); },
      schedule.shape);
}

std::optional<RateRange> named_range(const Schedule& schedule, const ScheduledGroup& group) {
  const auto range = [&](const PerGroup& floor, const PerGroup& peak) -> std::optional<RateRange> {
    if (!std::holds_alternative<double>(peak)) return std::nullopt;
    return RateRange{named_rate(floor, group), named_peak(peak, group)};
  };
  if (const auto* cycle = std::get_if<OneCycle>(&schedule.shape)) {
    return range(cycle->rate.low, cycle->rate.high);
  }
  const auto* warmup = std::get_if<Warmup>(&schedule.shape);
  return warmup != nullptr && warmup->peak ? range(warmup->low, *warmup->peak) : std::nullopt;
}

bool chains(const Schedule& schedule) {
  const auto& shape = schedule.shape;
  return !std::holds_alternative<Warmup>(shape) && !std::holds_alternative<WarmupCosine>(shape) &&
         !std::holds_alternative<RangeTest>(shape) && !std::holds_alternative<OneCycle>(shape);
}

std::optional<double> momentum(const Schedule& schedule, int64_t applied, size_t group_index) {
  const auto* cycle = std::get_if<OneCycle>(&schedule.shape);
  if (cycle == nullptr || !cycle->momentum) return std::nullopt;
  const OneCycle::Range& range = *cycle->momentum;
  const int64_t n = applied + schedule.head_start;
  return between(of_group(range.high, group_index), of_group(range.low, group_index),
                 cycle_height(*cycle, n)) *
         std::max(0.0, cycle_decay(*cycle, range, n));
}

}  // namespace tessera::config
