#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/optim/stock.h"
#include "tessera/checkpoints.h"
#include "zero/shards.h"

// Note [Stand-ins]
// An optimizer's state rests in the shards, or on the rank that steps a tensor, yet users reach for
// it through `state()`, on any rank. So where the state is elsewhere, `state()` has a *stand-in*:
// an entry of the usual class, whose tensors throw when they are used. Erasing or replacing one
// leaves a trace. Before the state is next used, the ranks pool those traces, and all make the same
// change.
namespace tessera::optim {

/// What is to become of one parameter's state.
struct StateChange {
  enum class Kind : uint8_t {
    erase,
    restart,     ///< As the optimizer was built, which is an `erase` for most.
    set,         ///< Takes `values`, where a number stands for all elements.
    copy,        ///< Takes `values` as they are, which an entry on rank `from` has.
    made,        ///< Rank `from` holds the state, and its user has changed it there.
    unreadable,  ///< Would be a `copy`, but that entry does not tell its values.
  };

  bool removes() const { return kind == Kind::erase || kind == Kind::restart; }

  size_t parameter = 0;
  Kind kind = Kind::erase;
  int from = 0;
  /// Ranks other than `from` have the numbers, but of larger tensors only the shape and dtype.
  StateDict values = StateDict();
};

/// One optimizer's state, by parameter. See Note [Stand-ins].
class State {
 public:
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  /// Leaves no stand-in behind.
  virtual ~State() = default;

  /// The same on every rank.
  virtual bool holds(size_t parameter) const = 0;

  /// Once `initialize` has succeeded. Until then, `state()` gets no stand-in and loses no entry.
  virtual void take_over() = 0;
  /// Whether `edits` has any.
  virtual bool is_edited() const = 0;
  /// What this rank's user has done to `state()`. Throws `UsageError` for what cannot be done.
  virtual std::vector<StateChange> edits() const = 0;
  /// Brings `state()` up to date, over any edits.
  virtual void show() = 0;

  /// Throws `UsageError`, on some rank, unless all can be made.
  virtual void check(std::span<const StateChange> changes) = 0;

  // The rest is for use inside a collective call.
  virtual void apply(std::span<const StateChange> changes) = 0;
  /// `options` are those of its group.
  virtual StateDict read(size_t parameter, const OptimizerOptions& options) = 0;
};

/// Inside a collective call. Every rank's `changes`, in one list with one for each parameter.
/// Throws if two ranks would change one differently.
std::vector<StateChange> pool_changes(std::vector<StateChange> changes, zero::Shards& shards);

/// A stand-in's tensor for this parameter.
at::Tensor stand_in_tensor(const zero::Parameter& parameter);
bool has_values(const at::Tensor& tensor);

/// Throws `UsageError` for this parameter's state in the optimizer `whom`.
[[noreturn]] void refuse_state(const std::string& whom, const zero::Parameter& parameter,
                               const std::string& cause_and_remedy);

}  // namespace tessera::optim
