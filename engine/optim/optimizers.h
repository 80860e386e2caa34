#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/optim/managed.h"

namespace tessera::optim {

/// Where a parameter sits.
struct Seat {
  size_t optimizer = 0;
  size_t group = 0;

  bool operator==(const Seat&) const = default;
};

/// All the optimizers of an engine, and the update that they make together.
class Optimizers {
 public:
  /// For the body of a call.
  Optimizers(std::span<const Recipe> recipes, const Inventory& inventory, zero::Shards& shards,
             LogSink log);

  std::deque<Managed>& all() { return all_; }
  /// Throws `UsageError` with the names that there are.
  Managed& named(const std::string& name);

  /// Reads the groups again, which the user may have changed.
  void rescan();
  const std::optional<Seat>& seat(size_t parameter) const { return seats_[parameter]; }
  /// As `initialize` set it up.
  const std::optional<Seat>& first_seat(size_t parameter) const { return first_seats_[parameter]; }
  /// Whether the optimizer's groups differ from those that `initialize` set up.
  bool has_regrouped(size_t optimizer) const;
  void add_group(const ParameterGroup& group, const std::string& name);
  std::vector<ParameterInfo> table();
  /// For a parameter with a sparse gradient, which only the fused rules treat as they treat zeros.
  void require_fused(size_t parameter);

  // The rest is for the body of a call.

  /// This rank's groups and hyperparameters. `compare` throws unless all ranks have the same, and
  /// then calls `take_in_edits` if any rank has some.
  std::string ballot();
  void compare(const zero::Ballots& ballots);

  /// Sets each optimizer's `norm` over the parameters that are `used`, whose gradients still need
  /// `scale`. Returns the name of one whose gradient is not finite, if there is one.
  std::optional<std::string> measure(const std::vector<bool>& used, double scale);
  /// Clips and updates those parameters.
  void update(const std::vector<bool>& used, double scale);
  /// Of the optimizers that `update` has moved. It runs the user's code, so it comes last.
  void advance_schedules();

  /// Makes the changes that any rank's user has made to a `state()`. See Note [Stand-ins]. If it
  /// throws, they are dropped.
  void take_in_edits();
  StateDict read_state(size_t parameter);
  void reset_state(std::span<const size_t> parameters);
  /// Rank 0's `values` count.
  void set_state(std::span<const size_t> parameters, const StateDict& values);

 private:
  void require_alike(const zero::Ballots& ballots) const;
  /// Makes all of `changes`, which are by optimizer, or throws and makes none.
  void change_state(const std::vector<std::vector<StateChange>>& changes);
  /// The optimizer that has state for it.
  std::optional<size_t> holder_of(size_t parameter);

  const Inventory& inventory_;
  zero::Shards& shards_;
  LogSink log_;
  std::deque<Managed> all_;
  std::vector<Managed*> updated_;
  std::vector<std::optional<Seat>> seats_;
  std::vector<std::optional<Seat>> first_seats_;
};

}  // namespace tessera::optim
