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
  Scheduling& scheduling() { return *scheduling_; }
  /// Null if the fused update stands in for the optimizer.
  OpaqueStepper* opaque() { return opaque_ ? &*opaque_ : nullptr; }
  kernels::Rule rule(size_t group) const;

  /// Appends a group of these parameters, taking them out of the others.
  void add_group(const ParameterGroup& rule, const std::vector<size_t>& parameters);

  /// Makes the groups after the first `fixed` those of a saved run, which added them as it went.
  void regroup(const std::vector<std::vector<size_t>>& members, size_t fixed);

  /// Throws, once, if the user has stepped the optimizer or its scheduler.
  void check();
  /// Every group's hyperparameters, for ranks to compare. Throws if a rate makes no sense.
  std::vector<std::vector<double>> hyperparameters() const;
  /// As they were set up, before any schedule.
  const std::vector<std::vector<double>>& first_hyperparameters() const { return first_; }

  /// What its gradients are multiplied by, given their `norm`: it clips, and turns to ascent.
  double gradient_factor() const;

  double norm = 0;  ///< At the last boundary, before clipping.

 private:
  void build(const Recipe& recipe);
  void sort_for_muon(size_t first_group);
  std::vector<double> apply_rules(const Recipe& recipe, bool groups_follow_rules);
  void import_state(const Recipe& recipe);

  config::TrainerSettings settings_;
  const Inventory& inventory_;
  zero::Shards& shards_;
  std::shared_ptr<Optimizer> object_;
  bool taken_over_ = false;
  std::string description_;
  std::vector<std::vector<double>> first_;
  std::optional<OpaqueStepper> opaque_;
  std::optional<Scheduling> scheduling_;
};

}  // namespace tessera::optim
