#include "zero/comm/sequencer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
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

}  // namespace

struct Sequencer::Vote {
  enum class Stance : uint8_t { meeting, asking, failed };

  Stance stance = Stance::meeting;
  std::string place = {};
  std::string ballot = {};  ///< From a rank that failed, why.
  Script tasks = {};        ///< The one asked for, or all that the phase needed.
  bool scripts_outdated = false;
};

Script merge(const std::vector<Script>& needs) {
  Script merged;
  for (const Script& each : needs) {
    auto cursor = merged.begin();
    for (const TaskId id : each) {
      const auto found = std::find(cursor, merged.end(), id);
      cursor = std::next(found != merged.end() ? found : merged.insert(cursor, id));
    }
  }
  return merged;
}

TaskId Sequencer::enrol(Task& task) {
  tasks_[next_id_] = &task;
  return next_id_++;
}

void Sequencer::withdraw(TaskId id) {
  tasks_.erase(id);
  scripts_outdated_ = true;
}

void Sequencer::call(const Call& call, const std::function<void(const Ballots&)>& body) {
  const bool outermost = calls_.empty();
  calls_.push_back(call.name);
  const auto leave = c10::make_scope_exit([&] {
    calls_.pop_back();
    if (!outermost) return;
    key_.clear();
    abandoned_.clear();
    start_phase();
  });
  try {
    if (call.check) call.check();
    const std::vector<Vote> votes = gather_at(call.name, pack(call.variant, call.ballot));
    Ballots ballots(votes.size());
    int64_t variant = 0;
    for (size_t rank = votes.size(); rank-- > 0;)
      unpack(votes[rank].ballot, variant, ballots[rank]);
    if (outermost) {
      key_ = pack(call.name, variant);  // Rank 0's variant, as all must follow one script.
      phase_ = 0;
      start_phase();
    }
    body(ballots);
    if (outermost && abandoned_.empty()) {  // This thread is free for it. See Note [Staged work].
      finish_script();
      settle_();
    }
    meet("the end of " + call.name);
    if (outermost) settle_();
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

void Sequencer::guard(const std::string& name, const std::function<void()>& work) {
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
  call({.name = failure ? name : "the end of " + name, .check = check},
       [](const Ballots& /*ballots*/) {});
}

Ballots Sequencer::meet(const std::string& place, const std::string& ballot) {
  Ballots ballots;
  for (Vote& each : gather_at(place, ballot)) ballots.push_back(std::move(each.ballot));
  return ballots;
}

void Sequencer::lockstep(const std::string& place, const std::function<void()>& exchanges) {
  meet(place);
  const PauseInterception pause;
  try {
    settle_();
    exchanges();
    settle_();
  } catch (...) {
    abandoned_ =
        c10::str("rank ", mesh_.rank(), " failed in ", place, ": ", describe_current_exception());
    mesh_.sever(abandoned_);
    throw;
  }
}

void Sequencer::demand(TaskId id) {
  if (!abandoned_.empty()) throw PeerError(abandoned_);
  if (is_scripted(id)) {
    // What stands before a task that yields may have been put there to be early.
    const bool yields = tasks_.at(id)->precedence() == Task::Precedence::yields;
    while (script_[cursor_] != id) {
      const auto passed = tasks_.find(script_[cursor_]);
      issue(script_[cursor_++], yields && passed != tasks_.end() && passed->second->due());
    }
    issue(script_[cursor_++], /*wanted=*/true);
  } else {
    finish_script();
    vote({.stance = Vote::Stance::asking, .place = calls_.back(), .tasks = {id}});
  }
}

void Sequencer::advance() {
  while (cursor_ < script_.size() && tasks_.at(script_[cursor_])->due()) {
    issue(script_[cursor_++], /*wanted=*/true);
  }
}

bool Sequencer::is_scripted(TaskId id) const {
  const auto rest = script_.begin() + static_cast<std::ptrdiff_t>(cursor_);
  return std::find(rest, script_.end(), id) != script_.end();
}

std::vector<Sequencer::Vote> Sequencer::vote(const Vote& mine) {
  const PauseInterception pause;
  hand_over_();
  std::vector<Vote> votes;
  for (const std::string& bytes :
       mesh_.share(pack(mine.stance, mine.place, mine.ballot, mine.tasks, scripts_outdated_))) {
    Vote& each = votes.emplace_back();
    unpack(bytes, each.stance, each.place, each.ballot, each.tasks, each.scripts_outdated);
    if (each.scripts_outdated) scripts_.clear();
  }
  scripts_outdated_ = false;

  Script asked;
  for (size_t rank = 0; rank < votes.size(); ++rank) {
    const Vote& each = votes[rank];
    if (each.stance == Vote::Stance::failed) {
      abandon(c10::str("rank ", rank, " failed in ", each.place, ": ", each.ballot));
    }
    if (each.stance == Vote::Stance::asking && std::ranges::count(asked, each.tasks[0]) == 0) {
      asked.push_back(each.tasks[0]);
    }
  }
  const bool asking = mine.stance == Vote::Stance::asking;
  for (const TaskId id : asked) issue(id, asking && id == mine.tasks[0]);
  return votes;
}

std::vector<Sequencer::Vote> Sequencer::gather_at(const std::string& place,
                                                  const std::string& ballot) {
  if (!abandoned_.empty()) throw PeerError(abandoned_);
  finish_script();
  std::vector<Vote> votes;
  do {
    votes = vote({.place = place, .ballot = ballot, .tasks = needs_});
  } while (std::ranges::count(votes, Vote::Stance::asking, &Vote::stance) > 0);

  for (size_t rank = 1; rank < votes.size(); ++rank) {
    if (votes[rank].place == votes[0].place) continue;
    abandon(c10::str("rank 0 is at ", votes[0].place, " while rank ", rank, " is at ",
                     votes[rank].place, "; every rank must make the same collective calls in the ",
                     "same order, on the same number of batches"));
  }
  if (!key_.empty()) {
    learn(votes);
    ++phase_;
    start_phase();
  }
  return votes;
}

void Sequencer::report_failure(const std::string& what) noexcept {
  try {
    if (abandoned_.empty()) {
      finish_script();
      vote({.stance = Vote::Stance::failed, .place = calls_.back(), .ballot = what});
    }
  } catch (...) {
    // A vote that reports a failure abandons the call. If it did not, the ranks have not heard.
    if (abandoned_.empty()) mesh_.sever(c10::str("rank ", mesh_.rank(), " failed: ", what));
  }
  try {
    settle_();
  } catch (...) {
    // The first failure is the one to throw.
  }
}

void Sequencer::issue(TaskId id, bool wanted) {
  const PauseInterception pause;
  try {
    const auto task = tasks_.find(id);
    if (task == tasks_.end())
      throw UsageError("another rank uses an engine that this one destroyed");
    task->second->issue(wanted);
  } catch (...) {
    mesh_.sever(c10::str("rank ", mesh_.rank(), " failed: ", describe_current_exception()));
    throw;
  }
}

void Sequencer::finish_script() {
  while (cursor_ < script_.size()) issue(script_[cursor_++], /*wanted=*/false);
}

void Sequencer::learn(const std::vector<Vote>& votes) {
  std::vector<Script> needs;
  needs.reserve(votes.size());
  for (const Vote& each : votes) needs.push_back(each.tasks);
  Script script = merge(needs);
  std::erase_if(script, [this](TaskId id) { return !tasks_.contains(id); });
  // Each leading task moves up to just behind the one before it, to be under way in good time.
  auto place = script.begin();
  for (auto at = script.begin(); at != script.end(); ++at) {
    const Task::Precedence precedence = tasks_.at(*at)->precedence();
    if (precedence == Task::Precedence::yields) continue;
    if (precedence == Task::Precedence::leads) std::rotate(place, at, std::next(at));
    place = std::next(at);
  }
  std::vector<Script>& phases = scripts_[key_];
  if (phases.size() <= phase_ && script.empty()) return;
  phases.resize(std::max(phases.size(), phase_ + 1));
  phases[phase_] = std::move(script);
}

void Sequencer::start_phase() {
  const auto known = scripts_.find(key_);
  const bool scripted = known != scripts_.end() && phase_ < known->second.size();
  script_ = scripted ? known->second[phase_] : Script();
  cursor_ = 0;
  needs_.clear();
}

void Sequencer::abandon(const std::string& reason) {
  abandoned_ = reason;
  throw PeerError(reason);
}

}  // namespace tessera::zero
