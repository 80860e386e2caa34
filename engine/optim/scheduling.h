#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "engine/config/schedule.h"
#include "engine/optim/stock.h"
#include "tessera/log.h"
#include "tessera/optimizers.h"

namespace tessera::optim {

/// Keeps one optimizer's rates on their schedule, whoever owns that.
class Scheduling {
 public:
  /// `title` names the optimizer in messages.
  Scheduling(Optimizer& optimizer, std::string title, LogSink log);

  /// Takes note of the optimizer's new groups, and brings them to the schedule's present.
  void add_groups(const std::vector<double>& lr_mults = {});

  /// `groups_known` is how many groups an object was built for.
  void attach(const SchedulerSource& source, size_t groups_known);
  void attach(const config::Schedule& schedule);
  /// Throws unless `source` could be attached.
  static void check_bound(const SchedulerSource& source, const Optimizer& optimizer);

  /// Throws, once, if the user has stepped the scheduler.
  void check();
  /// After an applied update.
  void advance();
  void step_plateau(double metric);
  int64_t applied() const { return applied_; }

 private:
  using Stepped = std::shared_ptr<torch::optim::LRScheduler>;
  using Plateau = std::shared_ptr<torch::optim::ReduceLROnPlateauScheduler>;
  struct Group {
    double base = 0;
    double lr_mult = 1;
  };

  void require_rates();
  void set_rate(size_t group, int64_t applied);

  Optimizer& optimizer_;
  std::string title_;
  LogSink log_;
  std::variant<std::monostate, config::Schedule, ScheduleFunction, Stepped, Plateau> scheduler_;
  std::vector<Group> groups_;
  int64_t applied_ = 0;
  unsigned own_steps_ = 0;  ///< What a scheduler object's count should be.
  size_t plateau_groups_ = 0;
};

}  // namespace tessera::optim
