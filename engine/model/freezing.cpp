#include "engine/model/model.h"

namespace tessera {

void Model::freeze(std::span<const size_t> parameters, std::optional<int64_t> until) {
  for (const size_t index : parameters) {
    ModelTensor& parameter = parameters_[index];
    if (parameter.tensor.requires_grad() || parameter.unfreeze_at) parameter.unfreeze_at = until;
    parameter.tensor.set_requires_grad(false);
  }
}

void Model::unfreeze(std::span<const size_t> parameters) {
  for (const size_t index : parameters) {
    parameters_[index].unfreeze_at.reset();
    parameters_[index].tensor.set_requires_grad(true);
  }
}

void Model::unfreeze_due(int64_t applied_updates) {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const std::optional<int64_t> due = parameters_[index].unfreeze_at;
    if (due && *due <= applied_updates) unfreeze({&index, 1});
  }
}

void Model::apply_freeze_config(std::span<const config::FreezeRule> rules, const LogSink& log) {
  const auto warn = [&](const std::string& miss) {
    log(LogLevel::warning, "tessera.freeze: " + miss);
  };
  for (const config::FreezeRule& rule : rules) freeze(select(rule.match, warn), rule.until_update);
  unfreeze_due(0);
  for (ModelTensor& each : parameters_) each.trained_at_first = each.tensor.requires_grad();
}

}  // namespace tessera
