#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

// The built-in schedules, as pure functions of the number of applied updates.
namespace tessera::config {

struct Schedule {};

/// One parameter group, as a schedule sees it.
struct ScheduledGroup {
  size_t index = 0;    ///< Its place in a parameter that lists one value per group.
  double base = 0;     ///< Its rate before any schedule, `lr_mult` included.
  double lr_mult = 1;  ///< Also applies where the schedule names a rate outright.
  /// Its rate in the previous update, which torch's chainable schedules multiply; `base` at first.
  double current = 0;
};

/// The group's rate in the update that follows `applied` updates.
double rate(const Schedule& schedule, int64_t applied, const ScheduledGroup& group);

/// Its first beta in that update, if the schedule cycles it.
std::optional<double> momentum(const Schedule& schedule, int64_t applied, size_t group_index);

/// How many groups the schedule's lists describe, if it has any list.
std::optional<size_t> listed_groups(const Schedule& schedule);

}  // namespace tessera::config
