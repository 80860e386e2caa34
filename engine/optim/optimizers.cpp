#include "engine/optim/optimizers.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "engine/optim/group_comparison.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::optim {
namespace {

void drop_repeats(std::vector<at::Tensor>& group, const std::string& whom, const Model& model,
                  const LogSink& log) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::erase_if(group, [&](const at::Tensor& tensor) {
    if (model.is_buffer(tensor) || seen.insert(tensor.unsafeGetTensorImpl()).second) {
      return false;
    }
    log(LogLevel::warning,
        whom + " lists \"" + model.parameters()[index_of(model, tensor, whom)].name() +
            "\" twice, as parameters() does with tied weights; it is updated once a step, where " +
            "LibTorch would update it twice");
    return true;
  });
}

/// An object may lack some, and a factory may pass over some that it was given.
void warn_of_unassigned(std::span<const std::optional<GroupIndex>> places, const Model& model,
                        const LogSink& log) {
  std::vector<std::string> left;
  for (size_t index = 0; index < places.size(); ++index) {
    const ModelTensor& parameter = model.parameters()[index];
    if (!places[index] && parameter.tensor.requires_grad()) left.push_back(parameter.name());
  }
  if (left.empty()) return;
  log(LogLevel::warning,
      c10::str(left.size(), " parameters, such as \"", left.front(), "\", require a gradient ",
               "but are in no optimizer, so they do not train; add or freeze them"));
}

}  // namespace

Optimizers::Optimizers(std::span<const OptimizerSpec> specs, const Model& model,
                       zero::Shards& shards, LogSink log)
    : model_(model), shards_(shards), log_(std::move(log)) {
  for (const OptimizerSpec& spec : specs) all_.emplace_back(spec, model, shards, log_);
  rescan();
  first_group_indices_ = group_indices_;
  take_in_edits();  // The state that the optimizers bring along.
  if (!all_.empty()) warn_of_unassigned(group_indices_, model, log_);
}

bool Optimizers::has_opaque() {
  return std::ranges::any_of(all_, [](EngineOptimizer& each) { return each.opaque() != nullptr; });
}

std::string Optimizers::description() const {
  std::vector<std::string> parts;
  parts.reserve(all_.size());
  for (const EngineOptimizer& each : all_) parts.push_back(each.description());
  return parts.empty() ? "optimizer: none, so forward only" : c10::Join(". ", parts);
}

void Optimizers::require_any() {
  if (!all_.empty()) return;
  throw UsageError(
      "this engine has no optimizer and runs forward only; add an \"optimizer\" section to the "
      "config, or pass one to initialize");
}

EngineOptimizer& Optimizers::named(const std::string& name) {
  const auto found = std::ranges::find(all_, name, &EngineOptimizer::name);
  if (found != all_.end()) return *found;
  std::string known;
  for (const EngineOptimizer& each : all_)
    known += (known.empty() ? "\"" : ", \"") + each.name() + "\"";
  require_any();
  throw UsageError("there is no optimizer \"" + name + "\"; choose from " + known);
}

void Optimizers::rescan() {
  std::vector<std::optional<GroupIndex>> places(model_.parameters().size());
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    EngineOptimizer& engine_optimizer = all_[optimizer];
    const std::string whom = title(engine_optimizer.name());
    std::vector<size_t> members;
    std::vector<OptimizerParamGroup>& groups = engine_optimizer.object()->param_groups();
    for (size_t group = 0; group < groups.size(); ++group) {
      drop_repeats(groups[group].params(), whom, model_, log_);
      for (const at::Tensor& tensor : groups[group].params()) {
        if (model_.is_buffer(tensor) && !tensor.requires_grad()) continue;
        const size_t index = members.emplace_back(index_of(model_, tensor, whom));
        const std::string& name = model_.parameters()[index].name();
        if (const std::optional<GroupIndex>& place = places[index]) {
          throw UsageError(c10::str("\"", name, "\" is in group ", place->group, " of ",
                                    title(all_[place->optimizer].name()), " and again in group ",
                                    group, " of ", whom, "; list it in one"));
        }
        if (all_.size() > 1 && holder_of(index).value_or(optimizer) != optimizer) {
          throw UsageError(c10::str("\"", name, "\" has state in another optimizer, so it cannot ",
                                    "move to ", whom, "; leave it where it was, or call ",
                                    "Engine::reset_optimizer_state before moving it"));
        }
        places[index] = GroupIndex{optimizer, group};
      }
    }
    engine_optimizer.scheduling().add_groups();
    if (OpaqueStepper* opaque = engine_optimizer.opaque()) opaque->place(members);
  }
  group_indices_ = std::move(places);
}

bool Optimizers::has_regrouped(size_t optimizer) const {
  const EngineOptimizer& engine_optimizer = all_[optimizer];
  const auto is_its = [&](const std::optional<GroupIndex>& place) {
    return place && place->optimizer == optimizer;
  };
  const auto stays = [&](const std::optional<GroupIndex>& now,
                         const std::optional<GroupIndex>& first) {
    return now == first || (!is_its(now) && !is_its(first));
  };
  return engine_optimizer.object()->param_groups().size() !=
             engine_optimizer.first_groups().size() ||
         !std::ranges::equal(group_indices_, first_group_indices_, stays);
}

std::optional<size_t> Optimizers::holder_of(size_t parameter) {
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    if (all_[optimizer].state().holds(parameter)) return optimizer;
  }
  return {};
}

void Optimizers::add_group(const ParameterGroup& group, const std::string& name) {
  EngineOptimizer& engine_optimizer = named(name);
  rescan();
  std::vector<size_t> available;
  for (size_t index = 0; index < group_indices_.size(); ++index) {
    if (!group_indices_[index] || &all_[group_indices_[index]->optimizer] == &engine_optimizer)
      available.push_back(index);
  }
  const RuleByParameter following = follow({&group, 1}, available, model_, name, log_);
  std::erase_if(available, [&](size_t index) { return !following[index]; });
  engine_optimizer.add_group(group, available);
  rescan();
}

std::vector<ParameterInfo> Optimizers::table() {
  rescan();
  std::vector<ParameterInfo> rows;
  for (const ModelTensor& parameter : model_.parameters()) {
    ParameterInfo row;
    row.name = parameter.name();
    row.frozen = !parameter.tensor.requires_grad();
    if (const std::optional<GroupIndex>& place = group_indices_[rows.size()]) {
      const EngineOptimizer& engine_optimizer = all_[place->optimizer];
      const OptimizerOptions& options =
          engine_optimizer.object()->param_groups()[place->group].options();
      row.optimizer = engine_optimizer.name();
      row.group = place->group;
      row.lr = rate_of(options).value_or(NAN);
      row.weight_decay = decay_of(options);
    }
    rows.push_back(std::move(row));
  }
  return rows;
}

std::vector<double> Optimizers::of_each_group(
    const std::string& name, std::optional<double> (*read)(const OptimizerOptions&)) {
  std::vector<double> values;
  if (name.empty() && all_.empty()) return values;
  EngineOptimizer& engine_optimizer = named(name);
  engine_optimizer.scheduling().add_groups();
  for (const auto& group : engine_optimizer.object()->param_groups()) {
    values.push_back(read(group.options()).value_or(NAN));
  }
  return values;
}

void Optimizers::require_fused(size_t parameter) {
  EngineOptimizer& engine_optimizer = all_[group_indices_[parameter]->optimizer];
  if (engine_optimizer.opaque() == nullptr) return;
  throw UsageError("the gradient of \"" + model_.parameters()[parameter].name() +
                   "\" is sparse, and " + title(engine_optimizer.name()) +
                   " would get it dense, which " +
                   "may change its algorithm; build that Embedding without sparse");
}

OptimizersDigest Optimizers::digest() {
  const auto is_edited = [](EngineOptimizer& each) { return each.state().is_edited(); };
  return {hash_of_groups(*this), std::ranges::any_of(all_, is_edited)};
}

void Optimizers::compare(const std::vector<OptimizersDigest>& all) {
  if (zero::first_different(zero::of_each(all, &OptimizersDigest::groups)) != 0) {
    refuse_different_groups(*this);
  }
  if (std::ranges::none_of(all, &OptimizersDigest::state_is_edited)) return;
  take_in_edits();
  shards_.ranks().order().barrier("the edited optimizer state");
}

void Optimizers::change_state(const std::vector<std::vector<StateChange>>& changes) {
  const auto is_none = [](const auto& each) { return each.empty(); };
  if (std::ranges::all_of(changes, is_none)) return;
  for (size_t i = 0; i < all_.size(); ++i) all_[i].state().check(changes[i]);
  for (size_t i = 0; i < all_.size(); ++i) {
    if (changes[i].empty()) continue;
    all_[i].state().apply(changes[i]);  // Its barrier follows every rank's checks.
    all_[i].state().show();
  }
}

void Optimizers::take_in_edits() {
  const auto drop_the_rest = c10::make_scope_exit([&] {
    for (EngineOptimizer& engine_optimizer : all_) engine_optimizer.state().show();
  });
  std::vector<std::vector<StateChange>> changes;
  changes.reserve(all_.size());
  for (EngineOptimizer& engine_optimizer : all_)
    changes.push_back(pool_changes(engine_optimizer.state().edits(), shards_));
  change_state(changes);
}

StateDict Optimizers::read_state(size_t parameter) {
  rescan();
  take_in_edits();
  const std::optional<GroupIndex>& place = group_indices_[parameter];
  if (!place) return StateDict();
  EngineOptimizer& engine_optimizer = all_[place->optimizer];
  return engine_optimizer.state().read(
      parameter, engine_optimizer.object()->param_groups()[place->group].options());
}

void Optimizers::reset_state(std::span<const size_t> parameters) {
  rescan();
  take_in_edits();
  std::vector<std::vector<StateChange>> changes(all_.size());
  for (const size_t index : parameters) {
    std::optional<size_t> optimizer = holder_of(index);
    if (!optimizer && group_indices_[index]) optimizer = group_indices_[index]->optimizer;
    if (optimizer) changes[*optimizer].push_back({index, StateChange::Kind::restart});
  }
  change_state(changes);
}

void Optimizers::set_state(std::span<const size_t> parameters, const StateDict& given) {
  StateDict values;
  for (const auto& item : given) {
    if (shards_.ranks().rank() != 0) break;
    const at::Tensor& value = item.value();
    if (!value.defined() || value.layout() != at::kStrided || value.is_complex() ||
        value.is_meta() || !has_values(value)) {
      throw UsageError("Engine::set_optimizer_state: \"" + item.key() +
                       "\" has no real, dense values; give it a tensor that has");
    }
    values.insert(item.key(), value.dim() == 0 ? value.detach().cpu() : value.detach());
  }
  rescan();
  take_in_edits();
  std::vector<StateChange> offered;
  if (shards_.ranks().rank() == 0) offered.push_back({0, StateChange::Kind::set, 0, values});
  StateChange change = pool_changes(std::move(offered), shards_).at(0);
  std::vector<std::vector<StateChange>> changes(all_.size());
  for (const size_t index : parameters) {
    if (!group_indices_[index]) {
      throw UsageError(
          "Engine::set_optimizer_state: \"" + model_.parameters()[index].name() +
          "\" is in no optimizer; give it to one, or choose patterns that leave it out");
    }
    change.parameter = index;
    if (!change.values.is_empty()) changes[group_indices_[index]->optimizer].push_back(change);
  }
  change_state(changes);
}

}  // namespace tessera::optim
