#include "engine/optim/scheduling.h"

#include <c10/util/overloaded.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "engine/optim/ownership.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::optim {
namespace {

unsigned& steps_of(torch::optim::LRScheduler& scheduler) {
  struct Reveal : torch::optim::LRScheduler {
    using LRScheduler::step_count_;
  };
  return scheduler.*&Reveal::step_count_;
}

using PlateauFloors = std::vector<float> torch::optim::ReduceLROnPlateauScheduler::*;
PlateauFloors plateau_floors();

/// An explicit instantiation may name a private member.
template <PlateauFloors kMember>
struct RevealFloors {
  friend PlateauFloors plateau_floors() { return kMember; }
};
template struct RevealFloors<&torch::optim::ReduceLROnPlateauScheduler::min_lrs>;

/// It has a floor for each group that it was built for, and would read past them.
bool has_outgrown(const Optimizer& optimizer,
                  const torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  return optimizer.param_groups().size() > (scheduler.*plateau_floors()).size();
}

/// LibTorch's schedulers keep their optimizer in a private reference, which is stored as a pointer.
template <class Scheduler>
bool refers_to(const Scheduler& scheduler, const Optimizer& optimizer) {
  const void* address = &optimizer;
  return memmem(static_cast<const void*>(&scheduler), sizeof(Scheduler), &address,
                sizeof(address)) != nullptr;
}

void set_rates(Optimizer& optimizer, const std::vector<Scheduling::Rate>& rates) {
  std::vector<OptimizerParamGroup>& groups = optimizer.param_groups();
  for (size_t group = 0; group < std::min(rates.size(), groups.size()); ++group) {
    OptimizerOptions& options = groups[group].options();
    if (rates[group].value && rate_of(options)) options.set_lr(*rates[group].value);
  }
}

}  // namespace

bool is_same_rate(double a, double b) { return std::abs(a - b) <= 1e-9 * std::abs(a); }

Scheduling::Scheduling(Optimizer& optimizer, double rate, std::string title, LogSink log)
    : optimizer_(optimizer), rate_(rate), title_(std::move(title)), log_(std::move(log)) {}

Scheduling::Group Scheduling::group_at(double base, double lr_mult) const {
  const double usual = rate_ * lr_mult;
  const double ratio = is_same_rate(base, usual) ? 1 : usual > 0 ? base / usual : INFINITY;
  return {.base = base, .lr_mult = lr_mult, .ratio = ratio, .first_rate = base};
}

config::ScheduledGroup Scheduling::scheduled_group(size_t group, double current) const {
  return {group, groups_[group].base, groups_[group].lr_mult, current, groups_[group].ratio};
}

void Scheduling::add_groups(const std::vector<double>& lr_mults) {
  const size_t count = optimizer_.param_groups().size();
  const size_t known = std::min(groups_.size(), count);
  groups_.resize(count);
  const auto* schedule = std::get_if<config::Schedule>(&scheduler_);
  const bool chains = schedule != nullptr && config::chains(*schedule);
  for (size_t group = known; group < count; ++group) {
    const OptimizerOptions& options = optimizer_.param_groups()[group].options();
    groups_[group] = group_at(rate_of(options).value_or(0),
                              group - known < lr_mults.size() ? lr_mults[group - known] : 1);
    groups_[group].first_decay = decay_of(options).value_or(0);
    for (int64_t applied = chains ? 0 : applied_; applied <= applied_; ++applied) {
      set_rate(group, applied);
    }
  }
  if (schedule != nullptr && known < count) warn_of_rates(*schedule, known);
}

void Scheduling::check_bound(const SchedulerSource& source, const Optimizer& optimizer) {
  const auto* stepped = std::get_if<Stepped>(&source);
  const auto* plateau = std::get_if<Plateau>(&source);
  if ((stepped != nullptr && *stepped && !refers_to(**stepped, optimizer)) ||
      (plateau != nullptr && *plateau && !refers_to(**plateau, optimizer))) {
    throw UsageError(
        "the scheduler is bound to another optimizer than the one it is to drive; build it on that "
        "one, which is *engine.optimizer() or the argument of a factory");
  }
}

void Scheduling::attach(const SchedulerSource& source) {
  if (origin_of(source, false) == Origin::none) {
    scheduler_ = {};
    return count_attachment();
  }
  require_rates();
  check_bound(source, optimizer_);
  const auto from_factory = [&](const auto& factory) {
    const auto made = factory(optimizer_);
    if (!made) throw UsageError("the scheduler factory of " + title_ + " returned null");
    attach(made);
  };
  const auto take = c10::overloaded(
      [](std::monostate) {}, [&](const SchedulerFactory& factory) { from_factory(factory); },
      [&](const PlateauSchedulerFactory& factory) { from_factory(factory); },
      [&](const ScheduleFunction& function) {
        scheduler_ = function;
        for (size_t group = 0; group < groups_.size(); ++group) set_rate(group, applied_);
      },
      [&](const Stepped& scheduler) {
        scheduler_ = scheduler;
        own_steps_ = steps_of(*scheduler);
      },
      [&](const Plateau& scheduler) {
        scheduler_ = scheduler;
        if (has_outgrown(optimizer_, *scheduler)) log_(LogLevel::warning, outgrown_plateau());
        fresh_plateau_ = std::make_shared<Plateau::element_type>(*scheduler);
      });
  std::visit(take, source);
  if (origin_of(source, false) != Origin::factory) count_attachment();
}

void Scheduling::count_attachment() {
  ++attachments_;
  metrics_.clear();
  if (resuming_) resume(*resuming_);
}

void Scheduling::attach(const config::Schedule& schedule) {
  require_rates();
  scheduler_ = schedule;
  count_attachment();
  if (config::momentum(schedule, 0, 0) && momentum_of(optimizer_.defaults()) == 0.0) {
    log_(LogLevel::notice, "the scheduler gives " + title_ + " a momentum, and cycles it; to go " +
                               "without, set cycle_momentum to false");
  }
  for (size_t group = 0; group < groups_.size(); ++group) set_rate(group, 0);

  const std::optional<size_t> listed = schedule.list_length;
  if (listed && *listed != groups_.size()) {
    log_(LogLevel::warning,
         c10::str("the scheduler lists values for ", *listed, " groups, but ", title_, " has ",
                  groups_.size(), "; groups past the end take the last value"));
  }
  warn_of_rates(schedule, 0);
}

void Scheduling::warn_of_rates(const config::Schedule& schedule, size_t first_group) {
  const auto* test = std::get_if<config::RangeTest>(&schedule.shape);
  const bool is_rate_unused = std::ranges::count(groups_, 1.0, &Group::ratio) == 0;
  for (size_t group = first_group; group < groups_.size(); ++group) {
    if (optimizer_.param_groups()[group].params().empty()) continue;
    const Group& own = groups_[group];
    const auto warn = [&](const auto&... rest) {
      log_(LogLevel::warning,
           c10::str("group ", group, " of ", title_, " has the rate ", own.base, rest...));
    };
    if (test != nullptr && std::holds_alternative<double>(test->low) &&
        own.ratio != groups_[0].ratio && !is_same_rate(own.ratio, groups_[0].ratio)) {
      return warn(", but the scheduler names one rate for all; list one for each group, or set ",
                  "them apart with lr_mult");
    }
    config::ScheduledGroup scheduled = scheduled_group(group, 0);
    const std::optional<config::RateRange> range = config::named_range(schedule, scheduled);
    if (!range || own.ratio == 1) continue;
    if (range->peak < range->floor) {
      return warn(" and peaks at ", range->peak, ", below the ", range->floor, " at which the ",
                  "scheduler starts it; list a minimum for each group, or use lr_mult");
    }
    if (is_rate_unused && !is_same_rate(range->peak, own.base)) {
      return warn(" and peaks at ", range->peak, ", as the scheduler's peak stands for the ",
                  "optimizer's rate of ", rate_, ", which no group has; if that is not meant, ",
                  "change the optimizer's rate, or list a peak for each group");
    }
  }
}

void Scheduling::require_rates() {
  add_groups();
  for (size_t group = 0; group < groups_.size(); ++group) {
    const OptimizerOptions& options = optimizer_.param_groups()[group].options();
    const std::optional<double> rate = rate_of(options);
    if (!rate) {
      throw UsageError("a scheduler cannot set the rate of " + title_ +
                       "; override get_lr and set_lr in " + c10::demangle(typeid(options).name()));
    }
    // Until there is a schedule, a rate written by hand is the base.
    if (std::holds_alternative<std::monostate>(scheduler_)) groups_[group].base = *rate;
  }
}

void Scheduling::require_momenta(const config::Schedule& schedule) const {
  if (!config::momentum(schedule, applied_, 0)) return;
  for (const OptimizerParamGroup& group : optimizer_.param_groups()) {
    const double momentum = momentum_of(group.options()).value_or(0);
    if (momentum < 1) continue;
    throw UsageError(c10::str("the scheduler has driven the momentum of ", title_, " to ", momentum,
                              ", which must stay below 1; lower decay_mom_rate, or raise ",
                              "decay_step_size"));
  }
}

void Scheduling::replace_unsound_momenta(const config::Schedule& schedule) {
  for (size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
    OptimizerOptions& options = optimizer_.param_groups()[group].options();
    if (momentum_of(options).value_or(0) < 1) continue;
    const double usual = momentum_of(optimizer_.defaults()).value_or(0);
    set_momentum(options, config::momentum(schedule, applied_, group).value_or(usual));
  }
}

std::string Scheduling::outgrown_plateau() const {
  return title_ + " has gained groups since its ReduceLROnPlateauScheduler was built, which that " +
         "cannot follow; attach a new one with set_scheduler";
}

void Scheduling::set_rate(size_t group, int64_t applied) {
  OptimizerOptions& options = optimizer_.param_groups()[group].options();
  const double base = groups_[group].base;
  if (const auto* function = std::get_if<ScheduleFunction>(&scheduler_)) {
    options.set_lr(base * (*function)(applied));
  } else if (const auto* schedule = std::get_if<config::Schedule>(&scheduler_)) {
    const double current = applied == 0 ? base : options.get_lr();
    options.set_lr(config::rate(*schedule, applied, scheduled_group(group, current)));
    if (const auto momentum = config::momentum(*schedule, applied, group)) {
      if (set_momentum(options, *momentum) || applied > 0 || group > 0) return;
      log_(LogLevel::notice, title_ + " has no momentum that the scheduler could cycle");
    }
  }
}

std::string Scheduling::kind() const {
  constexpr std::array kKinds = {"none", "config", "function", "object", "plateau"};
  return kKinds.at(scheduler_.index());
}

Scheduling::Progress Scheduling::progress() const {
  const auto* stepped = std::get_if<Stepped>(&scheduler_);
  Progress now = resuming_.value_or(Progress{
      kind(), attachments_, applied_, stepped != nullptr ? steps_of(**stepped) : 0, metrics_});
  now.groups = groups_;
  return now;
}

std::vector<double> Scheduling::scheduled_rates() const {
  constexpr int64_t kMostReplayed = 10'000'000;
  const auto* schedule = std::get_if<config::Schedule>(&scheduler_);
  if (schedule == nullptr) return {};
  const bool chains = config::chains(*schedule);
  if (chains && applied_ > kMostReplayed) return {};
  std::vector<double> rates;
  std::map<std::string, double> replayed;
  for (size_t group = 0; group < groups_.size(); ++group) {
    const Group& own = groups_[group];
    const auto [place, fresh] = replayed.try_emplace(zero::pack(own.base, own.lr_mult), own.base);
    double& rate = place->second;
    for (int64_t applied = chains ? 0 : applied_; applied <= applied_ && (fresh || !chains);
         ++applied) {
      rate = config::rate(*schedule, applied, scheduled_group(group, rate));
    }
    rates.push_back(rate);
  }
  return rates;
}

void Scheduling::resume(Progress saved) {
  applied_ = saved.applied;
  // Groups that were added since the load keep their own.
  groups_.resize(std::max(groups_.size(), saved.groups.size()));
  std::ranges::copy(saved.groups, groups_.begin());
  set_rates(optimizer_, saved.rates);
  const bool is_the_last = attachments_ >= saved.attachments && kind() == saved.kind;
  resuming_ = std::move(saved);
  // An earlier scheduler of the run may not even fit the groups that came after it.
  if (is_the_last) catch_up();
}

void Scheduling::catch_up() {
  const std::optional<Progress> saved = std::exchange(resuming_, {});
  if (!saved) return;
  attachments_ = saved->attachments;
  if (saved->kind != kind()) {
    return log_(LogLevel::warning, "the scheduler of " + title_ + " was of the kind \"" +
                                       saved->kind + "\" in the saved run and is \"" + kind() +
                                       "\" now");
  }
  if (const auto* schedule = std::get_if<config::Schedule>(&scheduler_)) {
    replace_unsound_momenta(*schedule);
    return follow_schedule(*schedule, *saved);
  }
  std::vector<Rate> rates;
  for (const auto& group : optimizer_.param_groups()) {
    const size_t index = rates.size();
    if (index < saved->rates.size() && saved->rates[index].rebased) set_rate(index, applied_);
    rates.push_back({rate_of(group.options())});
  }
  if (const auto* stepped = std::get_if<Stepped>(&scheduler_)) {
    while (steps_of(**stepped) < saved->steps) (*stepped)->step();
    own_steps_ = steps_of(**stepped) = static_cast<unsigned>(saved->steps);
  } else if (const auto* plateau = std::get_if<Plateau>(&scheduler_)) {
    auto* scheduler = plateau->get();
    const bool goes_back = !std::exchange(metrics_, saved->metrics).empty();
    if (goes_back && typeid(*scheduler) != typeid(Plateau::element_type)) {
      return log_(LogLevel::warning, "the scheduler of " + title_ + " is of a derived class, " +
                                         "which cannot go back; attach a new one before loading");
    }
    if (goes_back) {  // It has a reference, so it cannot be assigned to.
      std::destroy_at(scheduler);
      std::construct_at(scheduler, *fresh_plateau_);
    }
    if (has_outgrown(optimizer_, *scheduler)) return;  // It can never step again.
    for (const double metric : metrics_) scheduler->step(static_cast<float>(metric));
  }
  set_rates(optimizer_, rates);  // The steps have changed them once more.
}

void Scheduling::follow_schedule(const config::Schedule& schedule, const Progress& saved) {
  const std::vector<double> rates = scheduled_rates();
  const bool chains = config::chains(schedule);
  std::vector<OptimizerParamGroup>& groups = optimizer_.param_groups();
  bool told = false;
  for (size_t group = 0; group < std::min({rates.size(), saved.rates.size(), groups.size()});
       ++group) {
    OptimizerOptions& options = groups[group].options();
    const auto momentum = config::momentum(schedule, applied_, group);
    if (momentum && saved.revised) set_momentum(options, *momentum);
    const Rate& rate = saved.rates[group];
    const double before = options.get_lr();
    const bool is_off = !is_same_rate(rates[group], before);
    const bool follows =
        rate.scheduled.value_or(rate.rebased || !chains) || (rate.rebased && !chains);
    if (follows && (is_off || rate.rebased)) options.set_lr(rates[group]);
    const auto range = config::named_range(schedule, scheduled_group(group, 0));
    if (rate.rebased && range && groups_[group].ratio == 1 &&
        !is_same_rate(range->peak, groups_[group].base) && !std::exchange(told, true)) {
      log_(
          LogLevel::warning,
          c10::str("group ", group, " of ", title_, " peaks at ", range->peak, " whatever its new ",
                   "rate, since the scheduler names that peak; change warmup_max_lr or ",
                   "cycle_max_lr too"));
    }
    if (!is_off || rate.rebased || told) continue;
    if (follows) {
      told = true;
      log_(LogLevel::notice,
           c10::str("the scheduler of ", title_, " has changed, so group ", group,
                    " goes on at the rate ", rates[group], " instead of ", before));
    } else if (chains && !rate.scheduled) {
      told = true;
      log_(LogLevel::warning,
           c10::str("the scheduler of ", title_, " would have reached the rate ", rates[group],
                    ", but goes on from the checkpoint's ", before,
                    "; if you have changed it, start a new run from these weights, or load with ",
                    "load_lr_scheduler_states false"));
    }
  }
}

void Scheduling::check() {
  catch_up();
  if (const auto* schedule = std::get_if<config::Schedule>(&scheduler_)) require_momenta(*schedule);
  const auto* scheduler = std::get_if<Stepped>(&scheduler_);
  if (scheduler == nullptr) return;
  const unsigned steps = steps_of(**scheduler);
  if (std::exchange(own_steps_, steps) == steps) return;
  throw UsageError("the scheduler of " + title_ + " was stepped outside the engine, which steps " +
                   "it after each applied update; remove your scheduler->step(), or keep it and " +
                   "do not give that scheduler to the engine");
}

void Scheduling::advance() {
  ++applied_;
  for (size_t group = 0; group < groups_.size(); ++group) set_rate(group, applied_);
  if (const auto* scheduler = std::get_if<Stepped>(&scheduler_)) {
    (*scheduler)->step();
    own_steps_ = steps_of(**scheduler);
  }
}

void Scheduling::step_plateau(double metric) {
  const auto* scheduler = std::get_if<Plateau>(&scheduler_);
  if (scheduler == nullptr) {
    throw UsageError(title_ + " has no ReduceLROnPlateauScheduler, and the engine steps other " +
                     "schedulers by itself; remove this call, or attach one with set_scheduler");
  }
  catch_up();
  if (has_outgrown(optimizer_, **scheduler)) throw UsageError(outgrown_plateau());
  (*scheduler)->step(static_cast<float>(metric));
  metrics_.push_back(metric);
}

}  // namespace tessera::optim
