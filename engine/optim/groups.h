#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "engine/model/model.h"
#include "engine/optim/stock.h"

namespace tessera::optim {

ParameterGroup to_group(const config::GroupRule& rule);

/// The index of a tensor that the user gave to `whom`. Throws `UsageError` if it is a stranger.
size_t index_of(const Model& model, const at::Tensor& tensor, const std::string& whom);

/// For each parameter, the rule that it follows: the one that lists its handle, or else the first
/// that fits it.
using RuleByParameter = std::vector<std::optional<size_t>>;

/// Only `members` follow any. Warns of patterns and rules that get none.
RuleByParameter follow(std::span<const ParameterGroup> rules, std::span<const size_t> members,
                       const Model& model, const std::string& optimizer, const LogSink& log);

/// One group for each rule, empty or not, and a last one if any members follow none.
std::vector<OptimizerParamGroup> form_groups(size_t rules, const RuleByParameter& following,
                                             std::span<const size_t> members, const Model& model);

/// Splits a group by the numbers that `part_of` gives its parameters. The lowest keeps its place,
/// and the others become new last groups, in their order and with a copy of the options.
void split_group(Optimizer& optimizer, size_t group,
                 const std::function<size_t(const at::Tensor&)>& part_of);

void apply_rule(const ParameterGroup& rule, OptimizerOptions& options);

}  // namespace tessera::optim
