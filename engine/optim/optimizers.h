#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/checkpoint/checkpointable.h"
#include "engine/optim/engine_optimizer.h"
#include "zero/updater.h"

namespace tessera::optim {

/// The parameter group that a parameter is in.
struct GroupIndex {
  size_t optimizer = 0;
  size_t group = 0;

  bool operator==(const GroupIndex&) const = default;
};

/// What a rank says of its optimizers before an update.
struct OptimizersDigest {
  uint64_t groups = 0;  ///< A hash of the groups, their hyperparameters and what is frozen.
  bool state_is_edited = false;
};

/// Of one rank's shards of the gradients.
struct SquaredNorms {
  static auto fields(auto& self) { return std::tie(self.sums, self.not_finite); }

  std::vector<double> sums;          ///< By optimizer.
  std::optional<size_t> not_finite;  ///< A parameter whose norm is not finite.
};

/// All the optimizers of an engine, with their groups and schedules, and the update that they make
/// together. Most are *fused*: a `kernels::Rule` does their work on the shards, and its
/// `kernels::StateSpec` says what state it keeps there. Any other is *opaque*: its own `step` runs
/// on whole tensors. See `OpaqueStepper`.
class Optimizers final : public checkpoints::Checkpointable {
 public:
  /// Inside a collective call.
  Optimizers(std::span<const OptimizerSpec> specs, const Model& model, zero::Shards& shards,
             LogSink log);

  std::deque<EngineOptimizer>& all() { return all_; }
  const Model& model() const { return model_; }
  zero::Shards& shards() const { return shards_; }
  const LogSink& log() const { return log_; }
  bool has_opaque();
  /// Such as "optimizer: AdamW, from the config, fused; scheduler: none".
  std::string description() const;
  /// Throws `UsageError` if there is none.
  void require_any();
  /// Throws `UsageError` with the names that there are.
  EngineOptimizer& named(const std::string& name);

  /// Reads the groups again, which the user may have changed.
  void rescan();
  const std::optional<GroupIndex>& group_of(size_t parameter) const {
    return group_indices_[parameter];
  }
  /// As `initialize` set it up.
  const std::optional<GroupIndex>& first_group_of(size_t parameter) const {
    return first_group_indices_[parameter];
  }
  /// Whether the optimizer's groups differ from those that `initialize` set up.
  bool has_regrouped(size_t optimizer) const;
  void add_group(const ParameterGroup& group, const std::string& name);
  std::vector<ParameterInfo> table();
  /// What `read` finds in each group of that optimizer, or NaN. Nothing if the engine has none.
  std::vector<double> of_each_group(const std::string& name,
                                    std::optional<double> (*read)(const OptimizerOptions&));
  /// For a parameter with a sparse gradient, which only the fused rules treat as they treat zeros.
  void require_fused(size_t parameter);

  // The rest is for use inside a collective call.

  /// As of the last `rescan`. Throws `UsageError` for a hyperparameter that makes no sense.
  OptimizersDigest digest();
  /// Throws unless all ranks have the same groups and hyperparameters, and then calls
  /// `take_in_edits` if any rank has some.
  void compare(const std::vector<OptimizersDigest>& all);

  /// Starts them, over the parameters that are in a group and for which `has_gradient`. The result
  /// waits for the device if it has to.
  std::function<SquaredNorms()> squared_norms(const std::function<bool(size_t)>& has_gradient);
  /// Sets each optimizer's `norm` from those of all ranks, whose gradients still need `scale`.
  /// Returns the name of a parameter whose gradient is not finite, if there is one.
  std::optional<std::string> set_norms(const std::vector<SquaredNorms>& all, double scale);
  /// These clip and update the parameters that are `used`, in this order. The second is for
  /// `CollectiveOrder::run_agreed`, and passes `order` on to `updater`. It rounds differently at
  /// each `step`.
  void update_opaque(const std::vector<bool>& used, double scale);
  void update_fused(const std::vector<bool>& used, double scale, int64_t step,
                    zero::Updater& updater, std::span<const int32_t> order);
  /// Of the optimizers that the update has moved. It runs the user's code, so it comes last.
  void advance_schedules();

  /// Makes the changes that any rank's user has made to a `state()`. See Note [Stand-ins]. If it
  /// throws, they are dropped.
  void take_in_edits();
  StateDict read_state(size_t parameter);
  void reset_state(std::span<const size_t> parameters);
  /// Uses rank 0's `given`.
  void set_state(std::span<const size_t> parameters, const StateDict& given);

  void save(checkpoints::SavePlan& plan, const SaveOptions& options) override;
  void plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                 const LoadOptions& options) override;

 private:
  /// By optimizer, its parameters among those that are `used`.
  std::vector<std::vector<size_t>> members_among(const std::vector<bool>& used) const;
  /// Makes all of `changes`, which are by optimizer, or throws and makes none.
  void change_state(const std::vector<std::vector<StateChange>>& changes);
  /// The optimizer that has state for it.
  std::optional<size_t> holder_of(size_t parameter);

  const Model& model_;
  zero::Shards& shards_;
  LogSink log_;
  std::deque<EngineOptimizer> all_;
  std::vector<EngineOptimizer*> updated_;
  std::vector<std::optional<GroupIndex>> group_indices_;
  std::vector<std::optional<GroupIndex>> first_group_indices_;
};

}  // namespace tessera::optim
