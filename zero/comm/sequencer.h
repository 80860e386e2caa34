#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "zero/comm/mesh.h"

// Note [Order of collectives]
// Ranks may need different gathers and reductions, in different orders, yet all must issue the
// same ones in the same order. So a collective call is cut into phases by *meetings*, where every
// rank waits for the others. In a phase each rank issues the phase's *script*, needed or not. A
// rank that needs a task which the rest of the script lacks finishes the script and asks for it in
// a vote; ranks that have reached the meeting keep voting, and serve it. At the meeting the ranks'
// needs are merged into that phase's next script, so a steady run asks for nothing.
//
// Every vote also says where its rank is and whether it has failed. A disagreement is therefore an
// error on all ranks, and never a hang or a mixed-up buffer.
namespace tessera::zero {

/// A collective that is harmless when issued early, again, or for another rank's sake.
class Task {
 public:
  virtual ~Task() = default;
  /// Whether this rank would like it issued now, before it has to be.
  virtual bool due() const = 0;
  /// Starts it. Unless `wanted`, this rank only serves the others.
  virtual void issue(bool wanted) = 0;

  /// Scripts put a task that leads ahead of those that yield and were needed just before it. All
  /// that do not yield stay in their order.
  enum class Precedence { leads, keeps_place, yields };
  virtual Precedence precedence() const = 0;
};

using TaskId = int32_t;
using Script = std::vector<TaskId>;

/// A short script that holds each of `needs` in its order.
Script merge(const std::vector<Script>& needs);

/// What the ranks said at a meeting, in the order of the ranks.
using Ballots = std::vector<std::string>;

struct Call {
  std::string name;         ///< As users know it. It must be the same on every rank.
  int64_t variant = 0;      ///< Calls that need different tasks keep scripts apart by this.
  std::string ballot = {};  ///< What this rank says at the opening.
  /// Runs before the opening. If it throws, no rank starts on the body or the script.
  std::function<void()> check = {};
};

/// See Note [Order of collectives]. Use it from one thread at a time.
class Sequencer {
 public:
  /// `settle` joins the work that tasks have queued, and `hand_over` lets it go on by itself.
  Sequencer(Mesh& mesh, std::function<void()> settle, std::function<void()> hand_over)
      : mesh_(mesh), settle_(std::move(settle)), hand_over_(std::move(hand_over)) {}

  /// Every rank must enrol the same tasks in the same order.
  TaskId enrol(Task& task);
  void withdraw(TaskId id);

  /// Runs `body` between two meetings. If it throws on one rank, the others throw `PeerError`.
  /// A call inside another is a part of the outer one, and fails with it.
  void call(const Call& call, const std::function<void(const Ballots&)>& body);
  /// Runs `work`, which makes calls, and ends it with one more. If it throws on one rank, between
  /// calls too, the others throw `PeerError` from the call that they are in.
  void guard(const std::string& name, const std::function<void()>& work);
  bool in_call() const { return !calls_.empty(); }

  /// The rest is for the body of a call.
  Ballots meet(const std::string& place, const std::string& ballot = {});
  /// Meets, and runs exchanges that every rank makes alike. No vote can get between them, so a
  /// failure here severs the mesh.
  void lockstep(const std::string& place, const std::function<void()>& exchanges);

  /// Records that this rank needs the task at this point, for the next script.
  void note(TaskId id) { needs_.push_back(id); }
  /// Issues the task now, and whatever has to go before it.
  void demand(TaskId id);
  /// Issues the script as far as its tasks are due.
  void advance();
  bool is_scripted(TaskId id) const;

 private:
  struct Vote;

  std::vector<Vote> vote(const Vote& mine);
  std::vector<Vote> gather_at(const std::string& place, const std::string& ballot);
  void report_failure(const std::string& what) noexcept;
  void issue(TaskId id, bool wanted);
  void finish_script();
  void learn(const std::vector<Vote>& votes);
  void start_phase();
  [[noreturn]] void abandon(const std::string& reason);

  Mesh& mesh_;
  std::function<void()> settle_;
  std::function<void()> hand_over_;
  std::map<TaskId, Task*> tasks_;
  TaskId next_id_ = 0;
  bool scripts_outdated_ = false;
  std::map<std::string, std::vector<Script>> scripts_;

  std::vector<std::string> calls_;  ///< Those under way, the outermost first.
  std::string key_;                 ///< The outermost one's, in `scripts_`.
  size_t phase_ = 0;
  Script script_;
  size_t cursor_ = 0;
  Script needs_;
  std::string abandoned_;        ///< Why the ranks gave this call up, once they have.
  std::exception_ptr reported_;  ///< The last failure that the other ranks know of.
};

}  // namespace tessera::zero
