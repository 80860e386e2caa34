#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/optim/fused_state.h"
#include "engine/optim/opaque_state.h"
#include "engine/optim/optimizer_spec.h"
#include "engine/optim/scheduling.h"

namespace tessera::optim {

/// One optimizer of an engine, with its schedule and clipping.
class EngineOptimizer {
 public:
  /// Inside a collective call. Builds what the spec does not bring.
  EngineOptimizer(const OptimizerSpec& spec, const Model& model, zero::Shards& shards, LogSink log);

  EngineOptimizer(const EngineOptimizer&) = delete;
  EngineOptimizer& operator=(const EngineOptimizer&) = delete;

  const std::string& name() const { return settings_.name; }
  const std::shared_ptr<Optimizer>& object() const { return object_; }
  const std::string& description() const { return description_; }
  /// Two optimizers' states mean the same if this is the same. Checkpoints hold it, so the classes
  /// `Lamb` and `Muon` must keep their names.
  std::string algorithm() const;
  Scheduling& scheduling() { return *scheduling_; }
  /// Null if the fused update stands in for the optimizer.
  OpaqueStepper* opaque() { return opaque_ ? &*opaque_ : nullptr; }
  kernels::Rule rule(size_t group) const;
  State& state() { return fused_state_ ? static_cast<State&>(*fused_state_) : *opaque_state_; }
  /// The same as its own class. Each is valid only for that kind of optimizer.
  FusedState& fused_state() { return *fused_state_; }
  OpaqueState& opaque_state() { return *opaque_state_; }

  /// Appends a group of these parameters, taking them out of the others.
  void add_group(const ParameterGroup& rule, const std::vector<size_t>& parameters);

  /// Makes these its groups. A parameter that none lists stays where it is, if its group does.
  void regroup(const std::vector<std::vector<size_t>>& members);

  /// The rate first. Of an opaque optimizer, only the decay and the momentum follow.
  std::vector<double> hyperparameters(const OptimizerOptions& options) const;
  /// The reverse, but for the rate.
  void set_hyperparameters(OptimizerOptions& options, const std::vector<double>& numbers) const;
  /// Every group's, for ranks to compare. Throws if one makes no sense.
  std::vector<std::vector<double>> hyperparameters() const;

  /// A group as `initialize` set it up, before any schedule.
  struct FirstGroup {
    std::unique_ptr<OptimizerOptions> options;
    double lr_mult = 1;
  };
  const std::vector<FirstGroup>& first_groups() const { return first_groups_; }

  /// What its gradients are multiplied by, given their `norm`: it clips, and turns to ascent.
  double gradient_factor() const;
  bool is_lbfgs() const;
  /// How many times its weights an LBFGS may come to keep. Of any other, 0.
  int64_t history_copies() const;

  double norm = 0;  ///< At the last boundary, before clipping.

 private:
  /// Throws unless it can keep state in the engine's format. An opaque optimizer has no `rule`.
  void require_format(const kernels::Rule* rule) const;

  config::OptimizerConfig settings_;
  kernels::StateFormat format_;
  const Model& model_;
  std::shared_ptr<Optimizer> object_;
  std::string description_;
  std::vector<FirstGroup> first_groups_;
  std::optional<OpaqueStepper> opaque_;
  std::optional<FusedState> fused_state_;
  std::optional<OpaqueState> opaque_state_;
  std::optional<Scheduling> scheduling_;
};

}  // namespace tessera::optim
