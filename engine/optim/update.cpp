// The gradient norm, and the update that the optimizers make together.

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/optim/optimizers.h"
#include "zero/gradient_norms.h"

namespace tessera::optim {

std::function<SquaredNorms()> Optimizers::squared_norms(
    const std::function<bool(size_t)>& has_gradient) {
  std::vector<bool> wanted(group_indices_.size());
  for (size_t index = 0; index < wanted.size(); ++index) {
    wanted[index] = group_indices_[index] && has_gradient(index);
  }
  return [this, wanted, by_parameter = zero::squared_norms(shards_, wanted)] {
    const std::vector<double> squares = by_parameter();
    SquaredNorms own{std::vector<double>(all_.size()), {}};
    for (size_t index = 0; index < squares.size(); ++index) {
      if (!wanted[index]) continue;
      own.sums[group_indices_[index]->optimizer] += squares[index];
      if (!std::isfinite(squares[index])) own.not_finite = index;
    }
    return own;
  };
}

std::optional<std::string> Optimizers::set_norms(const std::vector<SquaredNorms>& all,
                                                 double scale) {
  std::vector<double> totals(all_.size());
  std::optional<std::string> name;
  for (const SquaredNorms& each : all) {
    std::ranges::transform(totals, each.sums, totals.begin(), std::plus());
    if (each.not_finite) name = model_.parameters()[*each.not_finite].name();
  }
  for (size_t i = 0; i < all_.size(); ++i) all_[i].norm = std::sqrt(totals[i]) * scale;
  return name;
}

std::vector<std::vector<size_t>> Optimizers::members_among(const std::vector<bool>& used) const {
  std::vector<std::vector<size_t>> members(all_.size());
  for (size_t index = 0; index < used.size(); ++index) {
    if (used[index]) members[group_indices_[index]->optimizer].push_back(index);
  }
  return members;
}

void Optimizers::update_opaque(const std::vector<bool>& used, double scale) {
  if (!has_opaque()) return;
  const std::vector<std::vector<size_t>> members = members_among(used);
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    EngineOptimizer& engine_optimizer = all_[optimizer];
    if (engine_optimizer.opaque() == nullptr || members[optimizer].empty()) continue;
    const double factor = scale * engine_optimizer.gradient_factor();
    engine_optimizer.opaque_state().run([&] {
      engine_optimizer.opaque()->step(members[optimizer], factor);
      for (const size_t index : members[optimizer])
        engine_optimizer.opaque_state().set_held(index, true);
    });
  }
  shards_.ranks().order().barrier("the update");
}

void Optimizers::update_fused(const std::vector<bool>& used, double scale, int64_t step,
                              zero::Updater& updater, std::span<const int32_t> order) {
  const std::vector<std::vector<size_t>> members = members_among(used);
  std::vector<std::optional<zero::Assignment>> assignments(used.size());
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    EngineOptimizer& engine_optimizer = all_[optimizer];
    if (engine_optimizer.opaque() != nullptr || members[optimizer].empty()) continue;
    const double factor = scale * engine_optimizer.gradient_factor();
    std::vector<kernels::Rule> rules(engine_optimizer.object()->param_groups().size());
    for (size_t group = 0; group < rules.size(); ++group)
      rules[group] = engine_optimizer.rule(group);
    for (const size_t index : members[optimizer]) {
      assignments[index] = {rules[group_indices_[index]->group], factor};
      if (const zero::Plan& plan = shards_.plan(); plan.state_format != kernels::StateFormat()) {
        assignments[index]->random =
            kernels::RandomBits::of(plan.rounding_seed, shards_.parameters()[index].name, step);
      }
      // A sum that was set already has its first value in it.
      auto* adagrad = std::get_if<kernels::Adagrad>(&assignments[index]->rule);
      if (adagrad != nullptr && engine_optimizer.state().holds(index))
        adagrad->initial_accumulator_value = 0;
    }
  }
  updater.update(assignments, order);
  updated_.clear();
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    EngineOptimizer& engine_optimizer = all_[optimizer];
    if (members[optimizer].empty()) continue;
    for (const size_t index : members[optimizer]) {
      if (assignments[index] && shards_.parameters()[index].steps > 0) {
        engine_optimizer.fused_state().set_held(index, true);
      }
      shards_.parameters()[index].updated = true;
      // A graph that was kept from before now fails as it would after LibTorch's own step.
      shards_.parameters()[index].tensor.unsafeGetTensorImpl()->bump_version();
    }
    if (engine_optimizer.opaque() == nullptr) engine_optimizer.state().show();
    updated_.push_back(&engine_optimizer);
  }
}

void Optimizers::advance_schedules() {
  for (EngineOptimizer* engine_optimizer : std::exchange(updated_, {}))
    engine_optimizer->scheduling().advance();
}

}  // namespace tessera::optim
