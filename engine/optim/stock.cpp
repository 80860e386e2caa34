#include "engine/optim/stock.h"

#include <c10/util/overloaded.h>
#include <torch/optim.h>

#include <algorithm>
#include <typeinfo>

#include "engine/optim/lamb.h"
#include "engine/optim/muon.h"
#include "tessera/error.h"
#include "tessera/optimizers.h"

namespace tessera::optim {
namespace {

namespace lib = torch::optim;

template <class Options>
std::unique_ptr<OptimizerOptions> adam_options(const auto& rule, double eps, bool amsgrad) {
  return std::make_unique<Options>(Options(rule.lr)
                                       .betas({rule.beta1, rule.beta2})
                                       .eps(eps)
                                       .weight_decay(rule.weight_decay)
                                       .amsgrad(amsgrad));
}

std::unique_ptr<OptimizerOptions> options_of(const kernels::Rule& rule) {
  using Result = std::unique_ptr<OptimizerOptions>;
  const auto convert = c10::overloaded(
      [](const kernels::Adam& r) {
        return r.decoupled_decay ? adam_options<lib::AdamWOptions>(r, r.eps, r.amsgrad)
                                 : adam_options<lib::AdamOptions>(r, r.eps, r.amsgrad);
      },
      [](const kernels::Lion& r) { return adam_options<lib::AdamWOptions>(r, 0, false); },
      [](const kernels::Sgd& r) -> Result {
        return std::make_unique<lib::SGDOptions>(lib::SGDOptions(r.lr)
                                                     .momentum(r.momentum)
                                                     .dampening(r.dampening)
                                                     .weight_decay(r.weight_decay)
                                                     .nesterov(r.nesterov));
      },
      [](const kernels::Adagrad& r) -> Result {
        return std::make_unique<lib::AdagradOptions>(
            lib::AdagradOptions(r.lr)
                .lr_decay(r.lr_decay)
                .weight_decay(r.weight_decay)
                .initial_accumulator_value(r.initial_accumulator_value)
                .eps(r.eps));
      },
      [](const kernels::RmsProp& r) -> Result {
        return std::make_unique<lib::RMSpropOptions>(lib::RMSpropOptions(r.lr)
                                                         .alpha(r.alpha)
                                                         .eps(r.eps)
                                                         .weight_decay(r.weight_decay)
                                                         .momentum(r.momentum)
                                                         .centered(r.centered));
      });
  return std::visit(convert, rule);
}

class FusedOptimizer : public Optimizer {
 public:
  FusedOptimizer(const std::vector<OptimizerParamGroup>& groups, const kernels::Rule& of)
      : Optimizer(groups, options_of(of)), rule(of) {}

  at::Tensor step(LossClosure /*closure*/) override {
    throw UsageError("the engine steps this optimizer; call engine.step() instead");
  }
  void save(torch::serialize::OutputArchive& /*archive*/) const override { refuse_archives(); }
  void load(torch::serialize::InputArchive& /*archive*/) override { refuse_archives(); }

  kernels::Rule rule;  ///< For what the options cannot state.
};

/// Calls `visit` with `base` as the first of `Types` that it is, and says whether it is any.
template <class... Types, class Base>
bool visit_as(Base& base, const auto& visit) {
  const auto attempt = [&]<class Type>(std::type_identity<Type>) {
    using Target = std::conditional_t<std::is_const_v<Base>, const Type, Type>;
    auto* typed = dynamic_cast<Target*>(&base);
    if (typed != nullptr) visit(*typed);
    return typed != nullptr;
  };
  return (attempt(std::type_identity<Types>()) || ...);
}

bool visit_stock(auto& options, const auto& visit) {
  return visit_as<lib::AdamOptions, lib::AdamWOptions, lib::SGDOptions, lib::AdagradOptions,
                  lib::RMSpropOptions>(options, visit);
}

/// Calls `visit` with a reference to the momentum or first beta.
bool visit_momentum(auto& options, const auto& visit) {
  return visit_as<lib::AdamOptions, lib::AdamWOptions>(
             options, [&](auto& o) { visit(std::get<0>(o.betas())); }) ||
         visit_as<lib::SGDOptions, lib::RMSpropOptions>(options,
                                                        [&](auto& o) { visit(o.momentum()); }) ||
         visit_as<LambOptions, MuonOptions>(options, [&](auto& o) { visit(o.beta1); });
}

/// Calls `visit` with references to all of a rule's hyperparameters.
void visit_numbers(kernels::Rule& rule, const auto& visit) {
  const auto numbers = c10::overloaded(
      [&](kernels::Adam& r) {
        visit(r.lr, r.beta1, r.beta2, r.eps, r.weight_decay, r.decoupled_decay, r.bias_correction,
              r.amsgrad);
      },
      [&](kernels::Lion& r) { visit(r.lr, r.beta1, r.beta2, r.weight_decay); },
      [&](kernels::Sgd& r) { visit(r.lr, r.momentum, r.dampening, r.weight_decay, r.nesterov); },
      [&](kernels::Adagrad& r) {
        visit(r.lr, r.lr_decay, r.weight_decay, r.initial_accumulator_value, r.eps);
      },
      [&](kernels::RmsProp& r) {
        visit(r.lr, r.alpha, r.eps, r.weight_decay, r.momentum, r.centered);
      });
  std::visit(numbers, rule);
}

}  // namespace

void refuse_archives() {
  throw UsageError(
      "the engine holds this optimizer's state in shards; call engine.save_checkpoint, "
      "load_checkpoint or get_optimizer_state instead");
}

std::shared_ptr<Optimizer> make_fused(const std::vector<OptimizerParamGroup>& groups,
                                      const kernels::Rule& rule) {
  return std::make_shared<FusedOptimizer>(groups, rule);
}

bool is_fused(const Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  return type == typeid(FusedOptimizer) || type == typeid(lib::Adam) ||
         type == typeid(lib::AdamW) || type == typeid(lib::SGD) || type == typeid(lib::Adagrad) ||
         type == typeid(lib::RMSprop);
}

kernels::Rule rule_of(const Optimizer& optimizer, const OptimizerOptions& options) {
  const OptimizerOptions& defaults = optimizer.defaults();
  if (typeid(options) != typeid(defaults)) {
    throw UsageError(c10::str("a parameter group has ", c10::demangle(typeid(options).name()),
                              "; give it ", c10::demangle(typeid(defaults).name()),
                              ", as its optimizer takes"));
  }
  const auto* fused = dynamic_cast<const FusedOptimizer*>(&optimizer);
  const auto adam = [&](const auto& o, bool decoupled) -> kernels::Rule {
    const auto [beta1, beta2] = o.betas();
    if (fused != nullptr && std::holds_alternative<kernels::Lion>(fused->rule)) {
      return kernels::Lion{o.lr(), beta1, beta2, o.weight_decay()};
    }
    const bool corrects = fused == nullptr || std::get<kernels::Adam>(fused->rule).bias_correction;
    return kernels::Adam{o.lr(),           beta1,     beta2,    o.eps(),
                         o.weight_decay(), decoupled, corrects, o.amsgrad()};
  };
  kernels::Rule rule;
  visit_stock(options, c10::overloaded(
                           [&](const lib::AdamOptions& o) { rule = adam(o, false); },
                           [&](const lib::AdamWOptions& o) { rule = adam(o, true); },
                           [&](const lib::SGDOptions& o) {
                             rule = kernels::Sgd{o.lr(), o.momentum(), o.dampening(),
                                                 o.weight_decay(), o.nesterov()};
                           },
                           [&](const lib::AdagradOptions& o) {
                             // LibTorch takes the first value of the sum from the optimizer, never
                             // from a group.
                             const auto& all = static_cast<const lib::AdagradOptions&>(defaults);
                             rule = kernels::Adagrad{o.lr(), o.lr_decay(), o.weight_decay(),
                                                     all.initial_accumulator_value(), o.eps()};
                           },
                           [&](const lib::RMSpropOptions& o) {
                             rule = kernels::RmsProp{o.lr(),           o.alpha(),    o.eps(),
                                                     o.weight_decay(), o.momentum(), o.centered()};
                           }));
  return rule;
}

std::vector<double> numbers_of(kernels::Rule rule) {
  std::vector<double> numbers;
  visit_numbers(rule, [&](auto... values) { numbers = {static_cast<double>(values)...}; });
  return numbers;
}

void set_numbers(const Optimizer& optimizer, OptimizerOptions& options,
                 const std::vector<double>& numbers) {
  kernels::Rule rule = rule_of(optimizer, options);
  visit_numbers(rule, [&]<class... Types>(Types&... values) {
    size_t next = 0;
    ((values = static_cast<Types>(numbers.at(next++))), ...);
  });
  const std::unique_ptr<OptimizerOptions> made = options_of(rule);
  visit_stock(options, [&]<class Type>(Type& typed) { typed = dynamic_cast<Type&>(*made); });
}

std::optional<double> rate_of(const OptimizerOptions& options) {
  try {
    return options.get_lr();
  } catch (const c10::Error&) {
    return {};  // LibTorch's base class throws.
  }
}

std::optional<double> decay_of(const OptimizerOptions& options) {
  std::optional<double> decay;
  visit_stock(options, [&](const auto& o) { decay = o.weight_decay(); });
  visit_as<HasWeightDecay>(options, [&](const auto& o) { decay = o.get_weight_decay(); });
  return decay;
}

bool set_decay(OptimizerOptions& options, double decay) {
  return visit_as<HasWeightDecay>(options, [&](auto& o) { o.set_weight_decay(decay); }) ||
         visit_stock(options, [&](auto& o) { o.weight_decay(decay); });
}

std::optional<double> momentum_of(const OptimizerOptions& options) {
  std::optional<double> momentum;
  visit_momentum(options, [&](const double& value) { momentum = value; });
  return momentum;
}

bool set_momentum(OptimizerOptions& options, double momentum) {
  return visit_momentum(options, [&](double& value) { value = momentum; });
}

std::vector<CommonOptions> common_options(const Optimizer& optimizer) {
  std::vector<CommonOptions> all;
  for (const OptimizerParamGroup& group : optimizer.param_groups()) {
    const OptimizerOptions& options = group.options();
    all.push_back({rate_of(options), decay_of(options), momentum_of(options)});
  }
  return all;
}

void set_common_options(Optimizer& optimizer, const std::vector<CommonOptions>& all) {
  std::vector<OptimizerParamGroup>& groups = optimizer.param_groups();
  for (size_t group = 0; group < std::min(all.size(), groups.size()); ++group) {
    OptimizerOptions& options = groups[group].options();
    const auto& [rate, decay, momentum] = all[group];
    if (rate && rate != rate_of(options)) options.set_lr(*rate);
    if (decay) set_decay(options, *decay);
    if (momentum) set_momentum(options, *momentum);
  }
}

}  // namespace tessera::optim
