#include "engine/optim/engine_optimizer.h"

#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "engine/config/node.h"
#include "engine/config/state_format.h"
#include "engine/optim/muon.h"
#include "engine/optim/registry.h"
#include "engine/optim/whole_parameters.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

/// As DeepSpeed chooses, by a tied weight's first name: embeddings and heads learn better under
/// Adam.
bool suits_muon(const ModelTensor& parameter) {
  const std::string name = config::lower_case(parameter.name());
  return parameter.tensor.dim() >= 2 && !fits("*embed*", name) && !fits("*lm_head*", name);
}

/// Null unless the optimizer is the config's Muon.
const config::MuonSettings* muon_of(const config::OptimizerConfig& settings) {
  return settings.optimizer ? std::get_if<config::MuonSettings>(&settings.optimizer->algorithm)
                            : nullptr;
}

std::shared_ptr<Optimizer> build_optimizer(const OptimizerSpec& spec, const Model& model,
                                           zero::Shards& shards) {
  if (spec.optimizer_origin == Origin::object) {
    return std::get<std::shared_ptr<Optimizer>>(spec.optimizer);
  }
  const std::vector<OptimizerParamGroup> groups =
      form_groups(spec.rules.size(), spec.following, spec.members, model);
  std::shared_ptr<Optimizer> built;
  with_whole_parameters(shards, [&] {
    built = spec.optimizer_origin == Origin::factory
                ? std::get<OptimizerFactory>(spec.optimizer)(groups)
                : make_configured(*spec.settings.optimizer, groups);
  });
  if (!built) throw UsageError("the factory of " + title(spec.name()) + " returned null");
  return built;
}

/// Under the config's Muon, gives Adam what does not suit it, in the groups from `first_group` on.
void sort_for_muon(Optimizer& optimizer, size_t first_group,
                   const config::OptimizerConfig& settings, const Model& model) {
  const config::MuonSettings* muon = muon_of(settings);
  if (muon == nullptr) return;
  const auto other = [&](const at::Tensor& tensor) {
    return !suits_muon(model.parameters()[*model.find(tensor)]);
  };
  std::vector<OptimizerParamGroup>& groups = optimizer.param_groups();
  for (size_t group = first_group, end = groups.size(); group < end; ++group) {
    if (std::ranges::none_of(groups[group].params(), other)) continue;
    const bool mixed = !std::ranges::all_of(groups[group].params(), other);
    if (mixed) split_group(optimizer, group, other);
    (mixed ? groups.back() : groups[group])
        .set_options(std::make_unique<MuonOptions>(MuonOptions::for_others(*muon)));
  }
}

/// Returns each group's `lr_mult`.
std::vector<double> apply_rules(Optimizer& optimizer, const OptimizerSpec& spec, const Model& model,
                                bool groups_follow_rules) {
  const auto rule_of = [&](const at::Tensor& tensor) -> std::optional<size_t> {
    const std::optional<size_t> index = model.find(tensor);
    return index ? spec.following[*index] : std::nullopt;
  };
  std::vector<OptimizerParamGroup>& groups = optimizer.param_groups();
  std::vector<double> lr_mults;
  for (size_t group = 0; group < groups.size(); ++group) {
    // Those that follow no rule keep the group's place, and the others come last, by their rules.
    split_group(optimizer, group, [&](const at::Tensor& each) -> size_t {
      const std::optional<size_t> rule = rule_of(each);
      return rule ? *rule + 1 : 0;
    });
    std::optional<size_t> own;
    if (!groups[group].params().empty()) {
      own = rule_of(groups[group].params().front());
    } else if (groups_follow_rules && group < spec.rules.size()) {
      own = group;
    }
    if (own) apply_rule(spec.rules[*own], groups[group].options());
    lr_mults.push_back(own ? spec.rules[*own].lr_mult : 1);
  }
  return lr_mults;
}

std::string cost_of_running_whole(const OptimizerSpec& spec, const Model& model) {
  int64_t bytes = 0;
  for (const size_t index : spec.members) {
    const at::Tensor& tensor = model.parameters()[index].tensor;
    if (!tensor.requires_grad()) continue;
    bytes += 2 * tensor.numel() * std::max<int64_t>(tensor.element_size(), sizeof(float));
  }
  return c10::str(
      title(spec.name()), " runs whole on rank 0, which keeps all its state and, ",
      "while the other ranks wait for its step, ", bytes,
      " bytes of weights and gradients; if it treats each tensor on its own, derive it ",
      "from tessera::PerTensorOptimizer or set tessera.",
      spec.name().empty() ? "" : "optimizers." + spec.name() + ".", "per_tensor_optimizer to true");
}

}  // namespace

EngineOptimizer::EngineOptimizer(const OptimizerSpec& spec, const Model& model,
                                 zero::Shards& shards, LogSink log)
    : settings_(spec.settings),
      format_(shards.plan().state_format),
      model_(model),
      object_(build_optimizer(spec, model, shards)) {
  const size_t groups_given = object_->param_groups().size();
  const size_t groups_formed =
      form_groups(spec.rules.size(), spec.following, spec.members, model).size();
  sort_for_muon(*object_, 0, settings_, model);
  const std::vector<double> lr_mults =
      apply_rules(*object_, spec, model,
                  spec.optimizer_origin != Origin::object && groups_given == groups_formed);

  if (is_fused(*object_)) {
    fused_state_.emplace(*object_, title(name()), model, shards);
  } else {
    require_format(nullptr);
    const bool per_tensor =
        settings_.per_tensor || dynamic_cast<const PerTensorOptimizer*>(object_.get()) != nullptr;
    opaque_.emplace(*object_, shards, per_tensor);
    opaque_state_.emplace(*object_, title(name()), *opaque_, shards,
                          spec.optimizer_origin != Origin::object);
    if (!per_tensor && shards.ranks().size() > 1) {
      log(LogLevel::notice, cost_of_running_whole(spec, model));
    }
    if (shards.plan().offloaded_state && shards.plan().offloaded_state->file) {
      log(LogLevel::notice, title(name()) + " keeps its own state, which stays in host memory; " +
                                "only its masters go to NVMe");
    }
  }

  hyperparameters();  // Throws before a schedule can hide one that makes no sense.
  for (const OptimizerParamGroup& group : object_->param_groups()) {
    first_groups_.push_back({group.options().clone(), lr_mults[first_groups_.size()]});
  }
  std::optional<double> own_rate = rate_of(object_->defaults());
  if (const auto* muon = muon_of(settings_); muon != nullptr && muon->common_lr) {
    own_rate = muon->common_lr;
  }
  scheduling_.emplace(*object_, own_rate.value_or(0), title(name()), std::move(log));
  scheduling_->add_groups(lr_mults);
  std::string scheduler = describe(spec.scheduler_origin);
  if (spec.scheduler_origin != Origin::config) {
    scheduling_->attach(spec.scheduler);
  } else {
    const config::SchedulerSettings& configured = *settings_.scheduler;
    scheduler = configured.type + " " + scheduler;
    if (const auto* schedule = std::get_if<config::Schedule>(&configured.algorithm)) {
      scheduling_->attach(*schedule);
    } else {
      scheduling_->attach(make_registered(configured, *object_));
    }
  }
  const Optimizer& object = *object_;
  description_ = c10::str(
      "optimizer", name().empty() ? "" : " \"" + name() + "\"", ": ",
      settings_.optimizer ? settings_.optimizer->type : c10::demangle(typeid(object).name()), ", ",
      describe(spec.optimizer_origin), opaque_ ? ", on whole tensors" : ", fused",
      "; scheduler: ", scheduler);
}

std::string EngineOptimizer::algorithm() const {
  const Optimizer& object = *object_;
  if (opaque_) return c10::demangle(typeid(object).name());
  constexpr std::array kNames = {"Adam", "SGD", "Lion", "Adagrad", "RMSprop"};
  return kNames.at(rule_of(object, object.defaults()).index());
}

void EngineOptimizer::require_format(const kernels::Rule* rule) const {
  if (!config::obstacle_to(format_, "", rule)) return;
  const Optimizer& object = *object_;
  const std::string whom = title(name()) + " (" + c10::demangle(typeid(object).name()) + ")";
  throw UsageError(config::obstacle_to(format_, whom, rule).value());
}

kernels::Rule EngineOptimizer::rule(size_t group) const {
  return rule_of(*object_, object_->param_groups().at(group).options());
}

void EngineOptimizer::add_group(const ParameterGroup& rule, const std::vector<size_t>& parameters) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(parameters.size());
  for (const size_t index : parameters) tensors.push_back(model_.parameters()[index].tensor);
  apply_rule(rule, *object_->defaults().clone());  // So that a refusal changes nothing.

  scheduling_->add_groups();
  std::vector<OptimizerParamGroup>& groups = object_->param_groups();
  for (OptimizerParamGroup& group : groups) {
    std::erase_if(group.params(), [&](const at::Tensor& tensor) {
      const std::optional<size_t> index = model_.find(tensor);
      return index && std::ranges::binary_search(parameters, *index);
    });
  }
  const size_t first = groups.size();
  groups.emplace_back(std::move(tensors), object_->defaults().clone());
  sort_for_muon(*object_, first, settings_, model_);
  for (size_t group = first; group < groups.size(); ++group) {
    apply_rule(rule, groups[group].options());
  }
  scheduling_->add_groups(std::vector(groups.size() - first, rule.lr_mult));
}

void EngineOptimizer::regroup(const std::vector<std::vector<size_t>>& members) {
  std::vector<OptimizerParamGroup>& groups = object_->param_groups();
  std::set<const c10::TensorImpl*> listed;
  for (const std::vector<size_t>& group : members) {
    for (const size_t index : group)
      listed.insert(model_.parameters()[index].tensor.unsafeGetTensorImpl());
  }
  for (OptimizerParamGroup& group : groups) {
    std::erase_if(group.params(), [&](const at::Tensor& each) {
      return listed.contains(each.unsafeGetTensorImpl());
    });
  }
  while (groups.size() > members.size()) groups.pop_back();
  for (size_t group = 0; group < members.size(); ++group) {
    const bool fresh = group == groups.size();
    if (fresh) groups.emplace_back(std::vector<at::Tensor>(), object_->defaults().clone());
    for (const size_t index : members[group]) {
      groups[group].params().push_back(model_.parameters()[index].tensor);
    }
    if (fresh) sort_for_muon(*object_, group, settings_, model_);
  }
}

std::vector<double> EngineOptimizer::hyperparameters(const OptimizerOptions& options) const {
  if (!opaque_) return numbers_of(rule_of(*object_, options));
  return {rate_of(options).value_or(0), decay_of(options).value_or(0),
          momentum_of(options).value_or(0)};
}

void EngineOptimizer::set_hyperparameters(OptimizerOptions& options,
                                          const std::vector<double>& numbers) const {
  if (opaque_) {
    set_decay(options, numbers.at(1));
    set_momentum(options, numbers.at(2));
    return;
  }
  const double rate = options.get_lr();
  set_numbers(*object_, options, numbers);
  options.set_lr(rate);
}

std::vector<std::vector<double>> EngineOptimizer::hyperparameters() const {
  std::vector<std::vector<double>> all;
  for (const OptimizerParamGroup& group : object_->param_groups()) {
    const OptimizerOptions& options = group.options();
    const double rate = rate_of(options).value_or(0);
    if (!std::isfinite(rate) || rate < 0) {
      throw UsageError(c10::str("group ", all.size(), " of ", title(name()), " has the rate ", rate,
                                "; make its schedule give a finite rate of 0 or more"));
    }
    if (!opaque_) {
      const kernels::Rule rule = rule_of(*object_, options);
      require_format(&rule);
    }
    all.push_back(hyperparameters(options));
    for (const double number : all.back()) {
      if (std::isfinite(number)) continue;
      throw UsageError(c10::str("group ", all.size() - 1, " of ", title(name()), " has ", number,
                                " among its hyperparameters; make them all finite"));
    }
  }
  return all;
}

bool EngineOptimizer::is_lbfgs() const {
  return dynamic_cast<const torch::optim::LBFGS*>(object().get()) != nullptr;
}

int64_t EngineOptimizer::history_copies() const {
  constexpr int64_t kWorkingCopies = 6;
  if (!is_lbfgs()) return 0;
  const auto& options =
      static_cast<const torch::optim::LBFGSOptions&>(object()->param_groups().at(0).options());
  return (2 * options.history_size()) + kWorkingCopies;
}

double EngineOptimizer::gradient_factor() const {
  constexpr double kNormEpsilon = 1e-6;  // As in clip_grad_norm_.
  // Its line search and its curvature need the true gradient, and clipping is on by default.
  const double limit = is_lbfgs() ? 0 : settings_.gradient_clipping;
  const double clip = limit > 0 ? std::min(1.0, limit / (norm + kNormEpsilon)) : 1;
  return settings_.maximize ? -clip : clip;
}

}  // namespace tessera::optim
