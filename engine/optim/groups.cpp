#include "engine/optim/groups.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "engine/optim/ownership.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

void check_values(const ParameterGroup& rule, const std::string& whom) {
  for (const double value :
       {rule.lr.value_or(0), rule.weight_decay.value_or(0), rule.lr_mult, rule.decay_mult}) {
    if (std::isfinite(value) && value >= 0) continue;
    throw UsageError(c10::str(whom, " has the value ", value,
                              "; rates, decays and their multipliers must be 0 or more"));
  }
}

}  // namespace

ParameterGroup to_group(const config::GroupRule& rule) {
  ParameterGroup group{.match = rule.match,
                       .lr = rule.lr,
                       .weight_decay = rule.weight_decay,
                       .lr_mult = rule.lr_mult,
                       .decay_mult = rule.decay_mult};
  for (const std::string& kind : rule.kinds) {
    group.kinds.push_back(kind == "bias"   ? ParameterKind::bias
                          : kind == "norm" ? ParameterKind::norm
                                           : ParameterKind::embedding);
  }
  return group;
}

size_t index_of(const Model& model, const at::Tensor& tensor, const std::string& whom) {
  if (const std::optional<size_t> index = model.find(tensor)) return *index;
  throw UsageError(c10::str(
      whom, " holds a tensor of shape ", tensor.sizes(), " that is no parameter of the engine's ",
      "modules; build it over this model's parameters(), or add the tensor's module to ",
      "EngineOptions::modules"));
}

RuleByParameter follow(std::span<const ParameterGroup> rules, std::span<const size_t> members,
                       const Model& model, const std::string& optimizer, const LogSink& log) {
  const std::vector<ModelTensor>& parameters = model.parameters();
  std::vector<bool> member(parameters.size());
  for (const size_t index : members) member[index] = true;
  const auto whom = [&](size_t rule) {
    return c10::str("parameter group ", rule, " of ", title(optimizer));
  };
  RuleByParameter following(parameters.size());
  for (size_t rule = 0; rule < rules.size(); ++rule) {
    check_values(rules[rule], whom(rule));
    for (const at::Tensor& tensor : rules[rule].params) {
      if (model.is_buffer(tensor) && !tensor.requires_grad()) continue;
      const size_t index = index_of(model, tensor, whom(rule));
      const std::string& name = parameters[index].name();
      if (!member[index]) {
        throw UsageError(whom(rule) + " lists \"" + name + "\", which is not among that " +
                         "optimizer's parameters; remove it, or give it to that optimizer");
      }
      if (following[index] && following[index] != rule) {
        throw UsageError(c10::str("\"", name, "\" is in both group ", *following[index], " and ",
                                  whom(rule), "; list it in one"));
      }
      following[index] = rule;
    }
  }
  for (size_t rule = 0; rule < rules.size(); ++rule) {
    const ParameterGroup& group = rules[rule];
    if (group.match.empty() && group.kinds.empty()) {
      if (!group.params.empty()) continue;
      log(LogLevel::warning,
          whom(rule) + " selects no parameter; for all that are left, give it the match \"*\"");
      continue;
    }
    bool warned = false;
    const auto warn = [&](const std::string& miss) {
      log(LogLevel::warning, whom(rule) + ": " + miss);
      warned = true;
    };
    const std::vector<size_t> fitting = group.match.empty()
                                            ? std::vector(members.begin(), members.end())
                                            : model.select(group.match, warn);
    bool gets_any = false;
    for (const size_t index : fitting) {
      const std::vector<ParameterKind>& kinds = parameters[index].kinds;
      const bool of_kind =
          group.kinds.empty() || std::ranges::find_first_of(kinds, group.kinds) != kinds.end();
      if (member[index] && of_kind && !following[index]) following[index] = rule;
      gets_any |= following[index] == rule;
    }
    if (!warned && !gets_any && group.params.empty()) {
      warn(
          "it gets no parameter, as what it fits is of another kind, in an earlier group or in "
          "another optimizer");
    }
  }
  return following;
}

std::vector<OptimizerParamGroup> form_groups(size_t rules, const RuleByParameter& following,
                                             std::span<const size_t> members, const Model& model) {
  std::vector<std::vector<at::Tensor>> lists(rules + 1);
  for (const size_t index : members) {
    lists[following[index].value_or(rules)].push_back(model.parameters()[index].tensor);
  }
  if (rules > 0 && lists.back().empty()) lists.pop_back();
  return {lists.begin(), lists.end()};
}

void split_group(Optimizer& optimizer, size_t group,
                 const std::function<size_t(const at::Tensor&)>& part_of) {
  std::vector<OptimizerParamGroup>& groups = optimizer.param_groups();
  std::map<size_t, std::vector<at::Tensor>> parts;
  for (const at::Tensor& tensor : groups[group].params()) parts[part_of(tensor)].push_back(tensor);
  if (parts.size() < 2) return;
  groups[group].params() = std::move(parts.extract(parts.begin()).mapped());
  for (auto& part : parts) {
    // Not add_param_group, which refuses parameters that have state.
    groups.emplace_back(std::move(part.second), groups[group].options().clone());
  }
}

void apply_rule(const ParameterGroup& rule, OptimizerOptions& options) {
  if (rule.lr || rule.lr_mult != 1) {
    const std::optional<double> rate = rate_of(options);
    if (!rate) {
      throw UsageError("a parameter group sets a rate; for that, override get_lr and set_lr in " +
                       c10::demangle(typeid(options).name()));
    }
    options.set_lr(rule.lr.value_or(*rate) * rule.lr_mult);
  }
  if (!rule.weight_decay && rule.decay_mult == 1) return;
  const double decay = rule.weight_decay.value_or(decay_of(options).value_or(0));
  if (!set_decay(options, decay * rule.decay_mult)) {
    throw UsageError("a parameter group sets a decay; for that, derive " +
                     c10::demangle(typeid(options).name()) + " from tessera::HasWeightDecay too");
  }
}

}  // namespace tessera::optim
