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
  void add_group(const ParameterGroup& group, const std::string& name);
  std::vector<ParameterInfo> table();
  /// For a parameter with a sparse gradient, which only the fused rules treat as they treat zeros.
  void require_fused(size_t parameter);

  // The rest is for the body of a call.

  /// This rank's groups and hyperparameters. `compare` throws unless all ranks have the same.
  std::string ballot();
  void compare(const zero::Ballots& ballots) const;

  /// Sets each optimizer's `norm` over the parameters that are `used`, whose gradients still need
  /// `scale`. Returns the name of one whose gradient is not finite, if there is one.
  std::optional<std::string> measure(const std::vector<bool>& used, double scale);
  /// Clips and updates those parameters.
  void update(const std::vector<bool>& used, double scale);
  /// Of the optimizers that `update` has moved. It runs the user's code, so it comes last.
  void advance_schedules();

  StateDict read_state(size_t parameter);

 private:
  const Inventory& inventory_;
  zero::Shards& shards_;
  LogSink log_;
  std::deque<Managed> all_;
  std::vector<Managed*> updated_;
  std::vector<std::optional<Seat>> seats_;
  std::vector<std::optional<size_t>> stepped_by_;  ///< Whose state each parameter has.
};

}  // namespace tessera::optim
