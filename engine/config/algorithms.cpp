#include "engine/config/algorithms.h"

#include <algorithm>

namespace tessera::config {
namespace {

double beta(const Cursor& params, size_t index) {
  return params["betas"].items().at(index).number();
}

/// Keys that a type does not declare are vacant, so this serves Lamb and Muon too.
kernels::Adam adam_rule(const Cursor& p) {
  return {.lr = p["lr"].number(),
          .beta1 = beta(p, 0),
          .beta2 = beta(p, 1),
          .eps = p["eps"].number(),
          .weight_decay = p["weight_decay"].number(),
          .decoupled_decay = p["adam_w_mode"].node().to_bool().value_or(true),
          .bias_correction = p["bias_correction"].node().to_bool().value_or(true),
          .amsgrad = p["amsgrad"].flag()};
}

kernels::Sgd sgd_rule(const Cursor& p, Findings& findings) {
  const kernels::Sgd sgd{.lr = p["lr"].number(),
                         .momentum = p["momentum"].number(),
                         .dampening = p["dampening"].number(),
                         .weight_decay = p["weight_decay"].number(),
                         .nesterov = p["nesterov"].flag()};
  if (sgd.nesterov &&
      ((sgd.momentum == 0 && !p["momentum"].node().is_guess) || sgd.dampening != 0)) {
    findings.error(p["nesterov"], "needs a momentum above 0 and no dampening");
  }
  return sgd;
}

kernels::Rule element_wise_rule(const std::string& type, const Cursor& p, Findings& findings) {
  const double lr = p["lr"].number();
  const double decay = p["weight_decay"].number();
  if (type == "SGD") return sgd_rule(p, findings);
  if (type == "Lion") return kernels::Lion{lr, beta(p, 0), beta(p, 1), decay};
  if (type == "Adagrad") {
    return kernels::Adagrad{.lr = lr,
                            .lr_decay = p["lr_decay"].number(),
                            .weight_decay = decay,
                            .initial_accumulator_value = p["initial_accumulator_value"].number(),
                            .eps = p["eps"].number()};
  }
  if (type == "RMSprop") {
    return kernels::RmsProp{.lr = lr,
                            .alpha = p["alpha"].number(),
                            .eps = p["eps"].number(),
                            .weight_decay = decay,
                            .momentum = p["momentum"].number(),
                            .centered = p["centered"].flag()};
  }
  kernels::Adam adam = adam_rule(p);
  if (type == "AdamW") adam.decoupled_decay = true;
  return adam;
}

LambSettings lamb_settings(const Cursor& p, Findings& findings) {
  const LambSettings lamb{.adam = adam_rule(p),
                          .eps_inside_sqrt = p["eps_inside_sqrt"].flag(),
                          .max_coeff = p["max_coeff"].number(),
                          .min_coeff = p["min_coeff"].number()};
  if (lamb.min_coeff > lamb.max_coeff) findings.error(p["min_coeff"], "must not exceed max_coeff");
  return lamb;
}

MuonSettings muon_settings(const Cursor& p) {
  const auto own_rate = [&](const char* name, double fallback) {
    return p[name].node().to_number().value_or(p["lr"].node().to_number().value_or(fallback));
  };
  MuonSettings muon{
      .lr = own_rate("muon_lr", 0.02), .momentum = p["momentum"].number(), .adam = adam_rule(p)};
  muon.adam.lr = own_rate("adam_lr", 3e-4);
  muon.common_lr = p["lr"].node().to_number();
  return muon;
}

PerGroup per_group(const Cursor& at) {
  if (!at.node().is<Node::List>()) return at.number();
  std::vector<double> values;
  for (const Cursor& item : at.items()) values.push_back(item.number());
  return values;
}

Ramp warmup_ramp(const Cursor& p) {
  return {std::max<int64_t>(2, p["warmup_num_steps"].integer()),
          p["warmup_type"].text() == "linear"};
}

Warmup warmup_shape(const Cursor& p) {
  const Cursor peak = p["warmup_max_lr"];
  return {.ramp = warmup_ramp(p),
          .low = per_group(p["warmup_min_lr"]),
          .peak = peak.present() ? std::optional(per_group(peak)) : std::nullopt,
          .total_steps = p["total_num_steps"].node().to_integer()};
}

OneCycle one_cycle_shape(const Cursor& p) {
  OneCycle cycle;
  cycle.up = {p["cycle_first_step_size"].number(), p["cycle_first_stair_count"].integer()};
  cycle.down = {p["cycle_second_step_size"].node().to_number().value_or(cycle.up.steps),
                p["cycle_second_stair_count"].node().to_integer().value_or(cycle.up.stairs)};
  cycle.decay_steps = p["decay_step_size"].number();
  cycle.rate = {per_group(p["cycle_min_lr"]), per_group(p["cycle_max_lr"]),
                p["decay_lr_rate"].number()};
  if (p["cycle_momentum"].flag()) {
    cycle.momentum = {per_group(p["cycle_min_mom"]), per_group(p["cycle_max_mom"]),
                      p["decay_mom_rate"].number()};
  }
  return cycle;
}

decltype(Schedule::shape) schedule_shape(const std::string& type, const Cursor& p) {
  // A required count is vacant where it was refused or is "auto".
  const auto count = [&](const char* name) { return p[name].node().to_integer().value_or(1); };
  if (type == "WarmupLR" || type == "WarmupDecayLR") return warmup_shape(p);
  if (type == "WarmupCosineLR") {
    return WarmupCosine{warmup_ramp(p), count("total_num_steps"), p["warmup_min_ratio"].number(),
                        p["cos_min_ratio"].number()};
  }
  if (type == "LRRangeTest") {
    return RangeTest{per_group(p["lr_range_test_min_lr"]), count("lr_range_test_step_size"),
                     p["lr_range_test_step_rate"].number(), p["lr_range_test_staircase"].flag()};
  }
  if (type == "OneCycle") return one_cycle_shape(p);
  if (type == "StepLR") return PeriodicDecay{count("step_size"), p["gamma"].number()};
  if (type == "ExponentialLR") return PeriodicDecay{1, p["gamma"].number()};
  if (type == "MultiStepLR") {
    MilestoneDecay decay{{}, p["gamma"].number()};
    for (const Cursor& item : p["milestones"].items()) decay.milestones.push_back(item.integer());
    return decay;
  }
  if (type == "LinearLR") {
    return LinearFactor{p["start_factor"].number(), p["end_factor"].number(), count("total_iters")};
  }
  if (type == "ConstantLR") return ConstantFactor{p["factor"].number(), count("total_iters")};
  return CosineAnnealing{count("T_max"), p["eta_min"].number()};
}

std::optional<size_t> common_list_length(const Cursor& params, Findings& findings) {
  std::optional<Cursor> first;
  for (const Cursor& param : params.items()) {
    if (!param.node().is<Node::List>() || param.node().key == "milestones") continue;
    if (!first) first = param;
    if (param.items().size() != first->items().size()) {
      findings.error(param, "differs in length from " + first->path() +
                                "; give one value for each parameter group");
    }
  }
  return first ? std::optional(first->items().size()) : std::nullopt;
}

}  // namespace

OptimizerSettings built_in_optimizer(const Cursor& section, Findings& findings) {
  const std::string type = section["type"].text();
  const Cursor params = section["params"];
  const bool maximize = params["maximize"].flag();
  if (type == "Lamb") return {type, lamb_settings(params, findings), maximize};
  if (type == "Muon") return {type, muon_settings(params), maximize};
  return {type, element_wise_rule(type, params, findings), maximize};
}

SchedulerSettings built_in_scheduler(const Cursor& section, Findings& findings) {
  const std::string type = section["type"].text();
  const Cursor params = section["params"];
  const Cursor total = params["total_num_steps"];
  const Cursor warmup = params["warmup_num_steps"];
  if (total.present() && total.integer() < warmup.integer() && !warmup.node().is_guess) {
    findings.warning(total, "ends before the " + brief(warmup.node()) + " warmup_num_steps");
  }
  return {type, Schedule{.shape = schedule_shape(type, params),
                         .head_start =
                             params["last_batch_iteration"].node().to_integer().value_or(-1) + 1,
                         .list_length = common_list_length(params, findings)}};
}

}  // namespace tessera::config
