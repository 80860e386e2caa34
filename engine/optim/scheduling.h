#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/config/schedule.h"
#include "engine/optim/stock.h"
#include "tessera/log.h"
#include "tessera/optimizers.h"

namespace tessera::optim {

/// But for rounding.
bool is_same_rate(double a, double b);

/// Keeps one optimizer's rates on their schedule, whoever owns that.
class Scheduling {
 public:
  struct Group {
    double base = 0;
    double lr_mult = 1;
    double ratio = 1;  ///< See `config::ScheduledGroup`.
    /// As they were when the group was added.
    double first_rate = 0;
    double first_decay = 0;
  };

  /// A group's rate in a saved run.
  struct Rate {
    std::optional<double> value = {};
    /// Whether the config's schedule had set it, and not the program, if that is known.
    std::optional<bool> scheduled = {};
    bool rebased = false;  ///< The user has changed its base, and `value` was scaled to that.
  };

  /// Where a schedule stands. LibTorch's schedulers cannot be saved, so they are replayed.
  struct Progress {
    std::string kind;
    int64_t attachments = 0;  ///< How many schedulers the run has had.
    int64_t applied = 0;
    int64_t steps = 0;                 ///< Of a scheduler object.
    std::vector<double> metrics = {};  ///< That a plateau scheduler has seen.
    std::vector<Group> groups = {};
    std::vector<Rate> rates = {};
    bool revised = false;  ///< The user has changed some hyperparameter.
  };

  /// `rate` is the optimizer's own, and `title` names it in messages.
  Scheduling(Optimizer& optimizer, double rate, std::string title, LogSink log);

  /// A group that is set up with this rate, `lr_mult` included.
  Group group_at(double base, double lr_mult) const;

  /// Takes note of the optimizer's new groups, and brings them to the schedule's present.
  void add_groups(const std::vector<double>& lr_mults = {});

  void attach(const SchedulerSource& source);
  void attach(const config::Schedule& schedule);
  /// Throws unless `source` could be attached.
  static void check_bound(const SchedulerSource& source, const Optimizer& optimizer);

  /// Throws if the schedule has driven a momentum to 1, and once if the user has stepped
  /// it.
  void check();
  /// After an applied update.
  void advance();
  void step_plateau(double metric);

  Progress progress() const;
  /// By group, the rate that the config's schedule gives now if nobody has written another. Empty
  /// without such a schedule, or where replaying it would take too long.
  std::vector<double> scheduled_rates() const;
  /// If the saved run had attached more schedulers than this one has, the last that is attached
  /// before the next update takes its position.
  void resume(Progress saved);

 private:
  using Stepped = std::shared_ptr<torch::optim::LRScheduler>;
  using Plateau = std::shared_ptr<torch::optim::ReduceLROnPlateauScheduler>;

  std::string kind() const;
  void count_attachment();
  /// Ends a `resume`: brings a scheduler object to the saved position, and leaves the rates.
  void catch_up();
  /// Gives the groups the rates of this run's schedule, unless the program had written theirs.
  void follow_schedule(const config::Schedule& schedule, const Progress& saved);
  /// Of groups whose own rates the schedule does not follow as one would expect.
  void warn_of_rates(const config::Schedule& schedule, size_t first_group);
  config::ScheduledGroup scheduled_group(size_t group, double current) const;
  void require_rates();
  void require_momenta(const config::Schedule& schedule) const;
  /// So that a run that `require_momenta` has stopped resumes under a mended config.
  void replace_unsound_momenta(const config::Schedule& schedule);
  std::string outgrown_plateau() const;
  void set_rate(size_t group, int64_t applied);

  Optimizer& optimizer_;
  double rate_;
  std::string title_;
  LogSink log_;
  std::variant<std::monostate, config::Schedule, ScheduleFunction, Stepped, Plateau> scheduler_;
  std::vector<Group> groups_;
  int64_t applied_ = 0;
  unsigned own_steps_ = 0;  ///< What a scheduler object's count should be.
  int64_t attachments_ = 0;
  std::vector<double> metrics_;
  std::shared_ptr<const torch::optim::ReduceLROnPlateauScheduler> fresh_plateau_;
  std::optional<Progress> resuming_;
};

}  // namespace tessera::optim
