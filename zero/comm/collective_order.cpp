#include "zero/comm/collective_order.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <span>
#include <utility>

#include "tessera/error.h"
#include "zero/comm/message.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {
namespace {

std::string describe_current_exception() {
  try {
    throw;
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception";
  }
}

bool holds(const Schedule& schedule, size_t begin, size_t end, TaskId id) {
  const auto part = std::span(schedule).subspan(begin, end - begin);
  return std::ranges::find(part, id) != part.end();
}

}  // namespace

/// What a rank says in a control exchange.
struct CollectiveOrder::Status {
  enum class Kind : uint8_t { waiting, ahead, asking, failed };

  static auto fields(auto& self) {
    return std::tie(self.kind, self.place, self.variant, self.may_loop, self.start, self.payload,
                    self.tasks, self.schedules_outdated);
  }

  Kind kind = Kind::waiting;
  std::string place = {};
  int64_t variant = 0;
  bool may_loop = false;
  Call::Start start = Call::Start::together;
  std::string payload = {};  ///< From a rank that failed, why.
  Schedule tasks = {};       ///< The one asked for, or all that the phase needed.
  bool schedules_outdated = false;
};

Schedule merge(const std::vector<Schedule>& needs) {
  Schedule merged;
  for (const Schedule& each : needs) {
    auto cursor = merged.begin();
    for (const TaskId id : each) {
      const auto found = std::find(cursor, merged.end(), id);
      cursor = std::next(found != merged.end() ? found : merged.insert(cursor, id));
    }
  }
  return merged;
}

TaskId CollectiveOrder::enrol(Task& task) {
  tasks_[next_id_] = &task;
  return next_id_++;
}

void CollectiveOrder::withdraw(TaskId id, std::function<void()> stand_in) {
  if (stand_in) stand_ins_[id] = std::move(stand_in);
  tasks_.erase(id);
  schedules_outdated_ = true;
}

void CollectiveOrder::call(const Call& call, const std::function<void()>& body) {
  run_call(
      call, [] { return std::string(); }, [&](const Payloads& /*all*/) { body(); });
}

void CollectiveOrder::run_call(const Call& call, const std::function<std::string()>& prepare,
                               const std::function<void(const Payloads&)>& body) {
  const bool outermost = calls_.empty();
  calls_.push_back(call.name);
  const auto leave = c10::make_scope_exit([&] {
    calls_.pop_back();
    if (!outermost) return;
    abandoned_.clear();
    if (!schedules_outdated_) stand_ins_.clear();
    start_phase({}, 0);
  });
  try {
    if (call.check) call.check();
    const std::string payload = prepare();
    body(outermost ? open(call, payload) : end_phase(call.name + call.detail, payload));
    if (outermost && abandoned_.empty()) {  // This thread is free for it. See Note [Staged work].
      finish_schedule();
      settle_();
    }
    const std::string end = "the end of " + call.name;
    if (call.end == Call::End::confirmed) {
      barrier(end);
      if (outermost) settle_();
    } else if (confirms_in_background_) {
      exchange_in_background({.place = end});
    }
  } catch (const PeerError& error) {
    report_failure(error.what());
    if (!outermost) throw;
    throw PeerError(call.name + ": " + error.what());
  } catch (...) {
    report_failure(describe_current_exception());
    reported_ = std::current_exception();
    throw;
  }
}

void CollectiveOrder::guard(const std::string& name, const std::function<void()>& work) {
  std::exception_ptr failure;
  try {
    work();
  } catch (const PeerError&) {
    throw;
  } catch (...) {
    failure = std::current_exception();
    if (failure == reported_) throw;
  }
  const auto check = [&] {
    if (failure) std::rethrow_exception(failure);
  };
  call({.name = failure ? name : "the end of " + name,
        .check = check,
        .end = Call::End::unconfirmed},
       [] {});
}

CollectiveOrder::Payloads CollectiveOrder::open(const Call& call, const std::string& payload) {
  const bool may_start_early = call.start == Call::Start::early && transport_.size() > 1;
  if (may_start_early && !schedules_outdated_ && pack(call.name, call.variant) == early_key_) {
    exchange_in_background({.kind = Status::Kind::ahead, .place = call.name + call.detail});
    start_phase(early_key_, 0);
    return {};
  }
  const std::vector<Status> all = wait_at({.place = call.name + call.detail,
                                           .variant = call.variant,
                                           .may_loop = call.may_loop,
                                           .start = call.start,
                                           .payload = payload});
  // All must follow one schedule: that of the ranks that are ahead, or else rank 0's.
  if (key_.empty()) {
    std::string key = pack(call.name, all[0].variant);
    if (all[0].may_loop) looping_keys_.insert(key);
    start_phase(std::move(key), 0);
  }
  if (std::ranges::count(all, Call::Start::early, &Status::start) == std::ssize(all)) {
    early_key_ = key_;
  }
  return of_each(all, &Status::payload);
}

void CollectiveOrder::exchange_in_background(const Status& own) {
  background_.run(
      [this, bytes = pack(own)] { background_results_.push_back(transport_.share(bytes)); });
  has_background_ = true;
}

void CollectiveOrder::finish_background() {
  if (!std::exchange(has_background_, false)) return;
  background_.finish(at::kCPU);
  for (const Payloads& result : std::exchange(background_results_, {})) {
    const std::vector<Status> all = unpack_each<Status>(result);
    review(all);
    require_same_place(all);
  }
}

void CollectiveOrder::drain() noexcept {
  try {
    background_.finish(at::kCPU);
  } catch (...) {
    // The transport has been aborted.
  }
}

CollectiveOrder::Payloads CollectiveOrder::end_phase(const std::string& place,
                                                     const std::string& payload) {
  const std::vector<Status> all = wait_at({.place = place, .payload = payload, .tasks = needs_});
  learn(all);
  start_phase(key_, phase_ + 1);
  return of_each(all, &Status::payload);
}

void CollectiveOrder::run_collectives(const std::string& place,
                                      const std::function<void()>& collectives) {
  barrier(place);
  run_agreed(place, collectives);
}

void CollectiveOrder::run_agreed(const std::string& place,
                                 const std::function<void()>& collectives) {
  const PauseInterception pause;
  try {
    settle_();
    collectives();
    settle_();
  } catch (...) {
    abandoned_ = c10::str("rank ", transport_.rank(), " failed in ", place, ": ",
                          describe_current_exception());
    transport_.abort(abandoned_);
    throw;
  }
}

void CollectiveOrder::demand(TaskId id) {
  if (!abandoned_.empty()) throw PeerError(abandoned_);
  while (!is_scheduled(id)) {
    finish_schedule();
    exchange({.kind = Status::Kind::asking, .place = calls_.back(), .tasks = {id}});
    if (cursor_ == lap_end_) return;  // It has been issued by itself, and no lap has begun.
  }
  // What stands before a task that yields may have been put there to be early.
  const bool yields = tasks_.at(id)->yields();
  while (schedule_[cursor_] != id) {
    const auto passed = tasks_.find(schedule_[cursor_]);
    issue(schedule_[cursor_++], yields && passed != tasks_.end() && passed->second->due());
  }
  issue(schedule_[cursor_++], /*wanted=*/true);
}

void CollectiveOrder::advance() {
  while (cursor_ < lap_end_ && tasks_.at(schedule_[cursor_])->due()) {
    issue(schedule_[cursor_++], /*wanted=*/true);
  }
}

bool CollectiveOrder::is_scheduled(TaskId id) const {
  return holds(schedule_, cursor_, lap_end_, id);
}

std::vector<CollectiveOrder::Status> CollectiveOrder::wait_at(const Status& own) {
  if (!abandoned_.empty()) throw PeerError(abandoned_);
  std::vector<Status> all;
  do {
    finish_schedule();
    all = exchange(own);
  } while (std::ranges::count(all, Status::Kind::asking, &Status::kind) > 0);
  require_same_place(all);
  return all;
}

std::vector<CollectiveOrder::Status> CollectiveOrder::exchange(Status own) {
  const PauseInterception pause;
  hand_over_();
  finish_background();
  own.schedules_outdated = schedules_outdated_;
  ++blocking_exchanges_;
  std::vector<Status> all = unpack_each<Status>(transport_.share(pack(own)));
  schedules_outdated_ = false;
  if (std::ranges::count(all, Status::Kind::ahead, &Status::kind) > 0) start_phase(early_key_, 0);
  review(all);

  Schedule asked;
  for (const Status& each : all) {
    if (each.kind == Status::Kind::asking && std::ranges::count(asked, each.tasks[0]) == 0) {
      asked.push_back(each.tasks[0]);
    }
  }
  const size_t next_end = asked.empty() ? lap_end_ : end_of_next_lap();
  const auto is_in_lap = [&](TaskId id) { return holds(schedule_, lap_end_, next_end, id); };
  if (std::ranges::any_of(asked, is_in_lap)) {
    lap_end_ = next_end;
    return all;
  }
  const bool asking = own.kind == Status::Kind::asking;
  for (const TaskId id : asked) issue(id, asking && id == own.tasks[0]);
  return all;
}

void CollectiveOrder::review(const std::vector<Status>& all) {
  if (std::ranges::any_of(all, &Status::schedules_outdated)) schedules_.clear();
  const auto failed = std::ranges::find(all, Status::Kind::failed, &Status::kind);
  if (failed == all.end()) return;
  abandon(
      c10::str("rank ", failed - all.begin(), " failed in ", failed->place, ": ", failed->payload));
}

void CollectiveOrder::require_same_place(const std::vector<Status>& all) {
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].place == all[0].place) continue;
    abandon(c10::str("rank 0 is at ", all[0].place, " while rank ", rank, " is at ",
                     all[rank].place, "; every rank must make the same collective calls in the ",
                     "same order, on the same number of batches"));
  }
}

void CollectiveOrder::report_failure(const std::string& what) noexcept {
  try {
    if (abandoned_.empty()) {
      finish_schedule();
      exchange({.kind = Status::Kind::failed, .place = calls_.back(), .payload = what});
    }
  } catch (...) {
    // An exchange that reports a failure abandons the call. If it did not, the ranks have not
    // heard.
    if (abandoned_.empty()) {
      transport_.abort(c10::str("rank ", transport_.rank(), " failed: ", what));
    }
  }
  drain();
  try {
    settle_();
  } catch (...) {
    // The first failure is the one to throw.
  }
}

void CollectiveOrder::issue(TaskId id, bool wanted) {
  const PauseInterception pause;
  try {
    const auto task = tasks_.find(id);
    if (task == tasks_.end())
      throw UsageError("another rank uses an engine that this one destroyed");
    task->second->issue(wanted);
  } catch (...) {
    transport_.abort(
        c10::str("rank ", transport_.rank(), " failed: ", describe_current_exception()));
    throw;
  }
}

void CollectiveOrder::finish_schedule() {
  while (cursor_ < lap_end_) issue(schedule_[cursor_++], /*wanted=*/false);
}

// One task may well come twice in a pass, as a tied embedding does. Two in a row are a repeat.
size_t CollectiveOrder::end_of_next_lap() const {
  if (!looping_keys_.contains(key_)) return schedule_.size();
  std::set<std::pair<TaskId, TaskId>> pairs;
  for (size_t at = lap_end_ + 1; at < schedule_.size(); ++at) {
    if (!pairs.emplace(schedule_[at - 1], schedule_[at]).second) return at;
  }
  return schedule_.size();
}

void CollectiveOrder::learn(const std::vector<Status>& all) {
  Schedule schedule = merge(of_each(all, &Status::tasks));
  std::erase_if(schedule, [this](TaskId id) { return !tasks_.contains(id); });
  // In each round, a leading task moves up to just behind where the one before it was.
  for (int round = 0; round < Task::kMostLead; ++round) {
    auto place = schedule.begin();
    for (auto at = schedule.begin(); at != schedule.end(); ++at) {
      const Task& task = *tasks_.at(*at);
      if (task.yields()) continue;
      if (task.lead() > round) std::rotate(place, at, std::next(at));
      place = std::next(at);
    }
  }
  std::vector<Schedule>& phases = schedules_[key_];
  if (phases.size() <= phase_ && schedule.empty()) return;
  phases.resize(std::max(phases.size(), phase_ + 1));
  phases[phase_] = std::move(schedule);
}

void CollectiveOrder::start_phase(std::string key, size_t phase) {
  key_ = std::move(key);
  phase_ = phase;
  const auto known = schedules_.find(key_);
  const bool scheduled = known != schedules_.end() && phase_ < known->second.size();
  schedule_ = scheduled ? known->second[phase_] : Schedule();
  cursor_ = lap_end_ = 0;
  lap_end_ = end_of_next_lap();
  needs_.clear();
}

void CollectiveOrder::abandon(const std::string& reason) {
  // Ranks that are ahead have issued what is left of the schedule.
  while (cursor_ < lap_end_) {
    const TaskId id = schedule_[cursor_++];
    const auto stand_in = stand_ins_.find(id);
    stand_in != stand_ins_.end() ? stand_in->second() : issue(id, /*wanted=*/false);
  }
  abandoned_ = reason;
  throw PeerError(reason);
}

}  // namespace tessera::zero
