#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/optim/opaque.h"
#include "engine/optim/recipe.h"
#include "engine/optim/scheduling.h"

namespace tessera::optim {

/// One optimizer of an engine, with its schedule and clipping.
class Managed {
 public:
  /// For the body of a call. Builds what the recipe does not bring.
  Managed(const Recipe& recipe, const Inventory& inventory, zero::Shards& shards, LogSink log);

  Managed(const Managed&) = delete;
  Managed& operator=(const Managed&) = delete;
  ~Managed();

  /// Once `initialize` has succeeded: empties a fused optimizer's own state.
  void take_over();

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

  /// Appends a group of these parameters, taking them out of the others.
  void add_group(const ParameterGroup& rule, const std::vector<size_t>& parameters);

  /// Makes these its groups. A parameter that none lists stays where it is, if its group does.
  void regroup(const std::vector<std::vector<size_t>>& members);

  /// Throws, once, if the user has stepped the optimizer or its scheduler.
  void check();
  /// Every group's hyperparameters, for ranks to compare. Throws if one makes no sense.
  std::vector<std::vector<double>> hyperparameters() const;
  /// As they were set up, before any schedule.
  const std::vector<std::vector<double>>& first_hyperparameters() const { return first_; }

  /// What its gradients are multiplied by, given their `norm`: it clips, and turns to ascent.
  double gradient_factor() const;

  double norm = 0;  ///< At the last boundary, before clipping.

 private:
  config::TrainerSettings settings_;
  const Inventory& inventory_;
  std::shared_ptr<Optimizer> object_;
  bool taken_over_ = false;
  std::string description_;
  std::vector<std::vector<double>> first_;
  std::optional<OpaqueStepper> opaque_;
  std::optional<Scheduling> scheduling_;
};

}  // namespace tessera::optim
