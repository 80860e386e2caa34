#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "offload/stream.h"
#include "zero/comm/backends/host_transport.h"
#include "zero/comm/message.h"

// Note [Order of collectives]
// Ranks may need different all-gathers and reduce-scatters, in different orders, yet all must issue
// the same ones in the same order. So a collective call is cut into phases by *control exchanges*,
// which are all-gathers of small messages between the hosts. In a phase each rank issues the
// phase's *schedule*, needed or not. A rank that needs a task which the rest of the schedule lacks
// finishes the schedule and asks for it in an exchange; ranks that have reached the end of the
// phase keep exchanging, and serve it. The ranks' needs are then merged into that phase's next
// schedule, so a steady run asks for nothing.
//
// A generation loop repeats a model's tasks as often as it likes, and the next such call may need
// them only once. So the schedule of a call that *may loop* is cut into *laps*, where it starts to
// repeat itself. A lap after the first is issued only if some rank asks for one of its tasks.
//
// Every message also says where its rank is and whether it has failed. A disagreement is therefore
// an error on all ranks, and never a hang or a mixed-up buffer.
//
// Note [Control exchanges of a step]
// A call opens and closes with an exchange, unless its `Call` says otherwise. In a step the host
// waits for three: backward's two, and the one that opens `step` and carries the gradient norm. At
// stage 3 it also waits for the one that closes forward. The others run in the background.
namespace tessera::zero {

/// A collective that is harmless when issued early, again, or for another rank's sake.
class Task {
 public:
  virtual ~Task() = default;
  /// Whether this rank would like it issued now, before it has to be.
  virtual bool due() const = 0;
  /// Starts it. Unless `wanted`, this rank only serves the others.
  virtual void issue(bool wanted) = 0;

  /// Whether others may overtake it. All that do not yield stay in their order.
  virtual bool yields() const = 0;
  /// Schedules put it ahead of tasks that yield, to be under way in good time: at most to just
  /// behind the `lead`th before it that does not. Up to `kMostLead`.
  virtual int lead() const { return 0; }
  static constexpr int kMostLead = 2;
};

using TaskId = int32_t;
using Schedule = std::vector<TaskId>;

/// A short schedule that holds each of `needs` in its order.
Schedule merge(const std::vector<Schedule>& needs);

struct Call {
  enum class Start : uint8_t {
    together,
    /// For a call without a message, whose tasks change nothing. If it is the same as the last such
    /// call, a rank starts on its schedule while the opening exchange is still on its way. Ranks
    /// that turn out to be elsewhere serve that schedule before all throw. Ranks may differ in it.
    early,
  };
  enum class End : uint8_t {
    confirmed,
    /// The caller waits for no closing exchange. Only for a body that issues no task, and in which
    /// each failure is either the same on all ranks or inside `run_agreed`.
    unconfirmed,
  };

  std::string name;         ///< As users know it. It must be the same on every rank.
  std::string detail = {};  ///< Follows the name in messages, and must be the same too.
  int64_t variant = 0;      ///< Calls that need different tasks keep schedules apart by this.
  bool may_loop = false;    ///< The same for all calls of one name and variant.
  /// Runs before the opening. If it throws, the body runs on no rank that waits for the opening.
  std::function<void()> check = {};
  Start start = Start::together;
  End end = End::confirmed;
};

/// Makes all ranks issue the same collectives in the same order, and turns any disagreement or
/// failure into an error on all. See Note [Order of collectives]. Use it from one thread at a time.
class CollectiveOrder {
 public:
  /// `settle` joins the work that tasks have queued, and `hand_over` lets it go on by itself.
  CollectiveOrder(HostTransport& transport, std::function<void()> settle,
                  std::function<void()> hand_over)
      : transport_(transport), settle_(std::move(settle)), hand_over_(std::move(hand_over)) {}

  /// Every rank must enrol the same tasks in the same order.
  TaskId enrol(Task& task);
  /// Ranks that start a call early may still issue the task. If this one then turns out to be
  /// elsewhere, it runs `stand_in`, which makes the same collectives on any values.
  void withdraw(TaskId id, std::function<void()> stand_in = {});
  /// From now on, an unconfirmed call still has its closing exchange, in the background. A
  /// library's collectives would wait for a rank that has failed in the call, and that exchange
  /// aborts them. Every rank must call this at the same point.
  void confirm_in_background() { confirms_in_background_ = true; }
  /// Waits for the exchanges in the background, which the other ranks need before this one exits.
  void drain() noexcept;

  /// Runs `body` as a collective call. If it throws on one rank, the others throw `PeerError`. A
  /// call inside another is a part of the outer one, and fails with it.
  void call(const Call& call, const std::function<void()>& body);
  /// The same, where the opening exchange carries the message that `prepare` returns, and `body`
  /// gets those of all ranks. What `prepare` throws counts as thrown at the start of the body, so
  /// a rank that is in the wrong call is told that first.
  template <class Prepare, class Body>
  void call(const Call& call, const Prepare& prepare, const Body& body) {
    using Message = decltype(prepare());
    std::exception_ptr failure;
    const auto own = [&]() -> std::string {
      try {
        return pack(prepare());
      } catch (...) {
        failure = std::current_exception();
        return {};
      }
    };
    run_call(call, own, [&](const Payloads& all) {
      if (failure) std::rethrow_exception(failure);
      if (std::ranges::count(all, "") > 0) barrier("the start of " + call.name);  // Throws.
      body(unpack_each<Message>(all));
    });
  }
  /// Runs `work`, which makes calls, and ends it with one more. If it throws on one rank, between
  /// calls too, the others throw `PeerError` from the call that they are in.
  void guard(const std::string& name, const std::function<void()>& work);
  bool in_call() const { return !calls_.empty(); }
  /// How many control exchanges this rank has waited for.
  int64_t blocking_exchanges() const { return blocking_exchanges_; }

  // The rest is for use inside a collective call. Ranks must be at the same `place`, which errors
  // name.

  void barrier(const std::string& place) { end_phase(place, {}); }
  /// Every rank's message, in the order of the ranks. See zero/comm/message.h.
  template <class Message>
  std::vector<Message> all_gather(const std::string& place, const Message& own) {
    return unpack_each<Message>(end_phase(place, pack(own)));
  }
  /// A barrier, and then `run_agreed`.
  void run_collectives(const std::string& place, const std::function<void()>& collectives);
  /// Runs collectives that every rank issues alike, straight after a control exchange. None can get
  /// between them to report a failure, so a failure aborts the transport.
  void run_agreed(const std::string& place, const std::function<void()>& collectives);

  /// Records that this rank needs the task at this point, for the next schedule.
  void note(TaskId id) { needs_.push_back(id); }
  /// Issues the task now, and whatever has to go before it.
  void demand(TaskId id);
  /// Issues the schedule as far as its tasks are due.
  void advance();
  bool is_scheduled(TaskId id) const;

 private:
  struct Status;
  using Payloads = std::vector<std::string>;

  void run_call(const Call& call, const std::function<std::string()>& prepare,
                const std::function<void(const Payloads&)>& body);
  Payloads open(const Call& call, const std::string& payload);
  void exchange_in_background(const Status& own);
  void finish_background();
  Payloads end_phase(const std::string& place, const std::string& payload);
  std::vector<Status> wait_at(const Status& own);
  std::vector<Status> exchange(Status own);
  void review(const std::vector<Status>& all);
  void require_same_place(const std::vector<Status>& all);
  void report_failure(const std::string& what) noexcept;
  void issue(TaskId id, bool wanted);
  void finish_schedule();
  size_t end_of_next_lap() const;
  void learn(const std::vector<Status>& all);
  void start_phase(std::string key, size_t phase);
  [[noreturn]] void abandon(const std::string& reason);

  HostTransport& transport_;
  std::function<void()> settle_;
  std::function<void()> hand_over_;
  std::map<TaskId, Task*> tasks_;
  std::map<TaskId, std::function<void()>> stand_ins_;
  TaskId next_id_ = 0;
  bool schedules_outdated_ = false;
  std::map<std::string, std::vector<Schedule>> schedules_;  ///< By the key of a call, and by phase.
  std::set<std::string> looping_keys_;
  std::string early_key_;  ///< Of the call that may start early. The same on all ranks.
  int64_t blocking_exchanges_ = 0;

  std::vector<std::string> calls_;  ///< Those under way, the outermost first.
  std::string key_;                 ///< The outermost one's.
  size_t phase_ = 0;
  Schedule schedule_;
  size_t cursor_ = 0;
  size_t lap_end_ = 0;  ///< How far all ranks will issue the schedule.
  Schedule needs_;
  std::string abandoned_;        ///< Why the ranks gave this call up, once they have.
  std::exception_ptr reported_;  ///< The last failure that the other ranks know of.

  bool confirms_in_background_ = false;
  bool has_background_ = false;
  std::vector<Payloads> background_results_;
  /// A thread, so that a lost rank is noticed even while the caller waits for its GPU.
  offload::Stream background_{at::kCPU, offload::Stream::Issue::from_thread};
};

}  // namespace tessera::zero
