#include "tests/engine/property/training.h"

#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

namespace lib = torch::optim;

struct Recipe {
  std::string section;
  OptimizerFactory make;
  std::function<void(lib::OptimizerOptions&, double)> set_decay = {};
};

template <class Class, class Options>
Recipe recipe(const Options& options, const char* type, const std::string& further = "") {
  return {c10::str("{type: '", type, "', params: {lr: ", options.lr(),
                   ", weight_decay: ", options.weight_decay(), ", ", further, "}}"),
          [options](const Groups& groups) { return std::make_shared<Class>(groups, options); },
          [](lib::OptimizerOptions& group, double decay) {
            static_cast<Options&>(group).weight_decay(decay);
          }};
}

Recipe recipe_of(const Draw& draw) {
  // Well above a gradient that is only rounding noise, which would otherwise move a weight.
  const double eps = c10::elementSize(draw.dtype) > 2 ? 1e-5 : 1e-2;
  const std::string with_eps = c10::str("eps: ", eps);
  const auto sgd = lib::SGDOptions(0.01).momentum(0.8).weight_decay(0.05);
  const auto adamw = lib::AdamWOptions(2e-3).eps(eps).weight_decay(0.1);
  switch (draw.algorithm) {
    case Algorithm::adam:
      return recipe<lib::Adam>(lib::AdamOptions(2e-3).eps(eps).weight_decay(0.05), "Adam",
                               with_eps + ", adam_w_mode: false");
    case Algorithm::adamw:
      return recipe<lib::AdamW>(adamw, "AdamW", with_eps);
    case Algorithm::amsgrad:
      return recipe<lib::AdamW>(lib::AdamWOptions(adamw).amsgrad(true).betas({0.9, 0.5}), "AdamW",
                                with_eps + ", amsgrad: true, betas: [0.9, 0.5], torch_adam: true");
    case Algorithm::sgd:
      return recipe<lib::SGD>(lib::SGDOptions(sgd).dampening(0.3), "SGD",
                              "momentum: 0.8, dampening: 0.3");
    case Algorithm::nesterov:
      return recipe<lib::SGD>(lib::SGDOptions(sgd).nesterov(true), "SGD",
                              "momentum: 0.8, nesterov: true");
    case Algorithm::adagrad:
      return recipe<lib::Adagrad>(
          lib::AdagradOptions(0.01).lr_decay(0.1).initial_accumulator_value(0.1), "Adagrad",
          "lr_decay: 0.1, initial_accumulator_value: 0.1");
    case Algorithm::rmsprop:
      return recipe<lib::RMSprop>(lib::RMSpropOptions(5e-4).eps(1e-2).momentum(0.5).centered(true),
                                  "RMSprop", "eps: 1e-2, momentum: 0.5, centered: true");
    case Algorithm::lamb:
      return {
          "{type: 'Lamb', params: {lr: 2e-3, eps: 1e-6, bias_correction: false}}",
          [](const Groups& groups) { return std::make_shared<Saving<PlainLamb>>(groups, 2e-3); }};
    case Algorithm::subclass:
      break;
  }
  return recipe<TwiceSgd>(sgd, "");
}

constexpr double kSideClipping = 0.2;
OptimizerPtr side_optimizer(const Groups& groups) {
  return std::make_shared<lib::SGD>(groups, lib::SGDOptions(0.02).momentum(0.5));
}

std::vector<at::Tensor> side_parameters(const DrawnNet& model) {
  return model.parameters_where([](const BlockDraw& block) { return block.has_side_optimizer; });
}

std::vector<at::Tensor> group_parameters(const DrawnNet& model, size_t group) {
  return model.parameters_where([&](const BlockDraw& block) { return block.group == group; });
}

/// The main optimizer as a user builds it: with the draw's groups, or with all in one.
OptimizerPtr main_optimizer(const Draw& draw, const DrawnNet& model, bool grouped) {
  Groups groups;
  for (size_t i = 0; grouped && i < draw.groups.size(); ++i) {
    groups.emplace_back(group_parameters(model, i));
  }
  std::vector<at::Tensor> rest = model.parameters_where([&](const BlockDraw& block) {
    return !block.has_side_optimizer && !(grouped && block.group);
  });
  std::ranges::copy(model.outer_parameters(), back_inserter(rest));
  groups.emplace_back(rest);
  const Recipe chosen = recipe_of(draw);
  OptimizerPtr optimizer = chosen.make(groups);
  for (size_t i = 0; i + 1 < groups.size(); ++i) {
    lib::OptimizerOptions& options = optimizer->param_groups()[i].options();
    options.set_lr(options.get_lr() * draw.groups[i].lr_mult);
    if (const auto decay = draw.groups[i].weight_decay) chosen.set_decay(options, *decay);
  }
  return optimizer;
}

double fading(int64_t update) { return 2 / (2 + static_cast<double>(update)); }

std::shared_ptr<lib::LRScheduler> step_lr(lib::Optimizer& optimizer) {
  return std::make_shared<lib::StepLR>(optimizer, 2, 0.5);
}

constexpr const char* kWarmup =
    "scheduler={type: 'WarmupLR', params: {warmup_num_steps: 2, warmup_type: 'linear'}}";
/// As in DeepSpeed, the first two updates share a rate.
double warming(int64_t update) { return std::clamp(static_cast<double>(update - 1) / 2, 0.0, 1.0); }

std::vector<std::string> block_names(const Draw& draw,
                                     const std::function<bool(const BlockDraw&)>& chosen) {
  std::vector<std::string> names;
  for (size_t i = 0; i < draw.blocks.size(); ++i) {
    if (chosen(draw.blocks[i])) names.push_back(c10::str("b", i));
  }
  return names;
}

void add_groups(const Draw& draw, const DrawnNet& model, std::vector<std::string>& settings,
                EngineOptions& options) {
  if (draw.grouping == Grouping::own_groups) return;
  std::ostringstream rules;
  for (size_t i = 0; i < draw.groups.size(); ++i) {
    ParameterGroup group{.weight_decay = draw.groups[i].weight_decay,
                         .lr_mult = draw.groups[i].lr_mult};
    group.match = block_names(draw, [&](const BlockDraw& block) { return block.group == i; });
    if (group.match.empty()) group.match = {"nothing"};
    if (draw.grouping == Grouping::config) {
      rules << "{match: ['" << c10::Join("', '", group.match) << "'], lr_mult: " << group.lr_mult;
      if (group.weight_decay) rules << ", weight_decay: " << *group.weight_decay;
      rules << "},";
      continue;
    }
    if (draw.grouping == Grouping::handles) {
      group.params = group_parameters(model, i);
      if (!group.params.empty()) group.match.clear();
    }
    options.parameter_groups.push_back(group);
  }
  settings.push_back(c10::str("tessera.param_groups=[", rules.str(), "]"));
}

void set_frozen(const DrawnNet& model, const std::function<bool(const BlockDraw&)>& frozen) {
  for (const at::Tensor& each : model.parameters()) each.set_requires_grad(true);
  for (const at::Tensor& each : model.parameters_where(frozen)) each.set_requires_grad(false);
}

/// Leaves the weighted mean gradient of that step on `masters`. `copy` computes it, in its dtype.
void accumulate(const Draw& draw, int64_t step, SumOrder order, DrawnNet& masters, DrawnNet& copy) {
  const double scale = draw.dtype == at::kHalf ? 256 : 1;
  const std::vector<at::Tensor> sums = masters.distinct_parameters();
  const std::vector<at::Tensor> weights = copy.distinct_parameters();
  for (size_t i = 0; i < sums.size(); ++i) weights[i].set_data(sums[i].detach().to(draw.dtype));
  masters.zero_grad();
  double total = 0;
  for (int turn = 0; turn < draw.slots; ++turn) {
    const int slot = order == SumOrder::forward ? turn : draw.slots - 1 - turn;
    const Batch batch{.step = step, .slot = slot, .dtype = draw.dtype};
    const double weight = copy.weight_of(batch);
    if (weight == 0) continue;
    total += weight;
    copy.zero_grad();
    (copy.loss(batch) * scale).backward();
    for (size_t i = 0; i < sums.size(); ++i) {
      if (!weights[i].grad().defined()) continue;
      const at::Tensor term = weights[i].grad().to(sums[i].dtype()) * weight;
      sums[i].mutable_grad() = sums[i].grad().defined() ? sums[i].grad() + term : term;
    }
  }
  for (const at::Tensor& sum : sums) {
    if (sum.grad().defined()) sum.mutable_grad() /= total * scale;
  }
}

double clip(const lib::Optimizer& optimizer, double limit) {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer.param_groups()) {
    std::ranges::copy(group.params(), back_inserter(all));
  }
  return torch::nn::utils::clip_grad_norm_(all, limit > 0 ? limit : 1e30);
}

}  // namespace

Engine drawn_engine(const Draw& draw, const Leg& leg, const std::shared_ptr<DrawnNet>& model,
                    const World& world) {
  model->recomputes = true;
  std::vector<std::string> settings{c10::str("gradient_clipping=", draw.clipping)};
  std::ranges::copy(leg.settings, back_inserter(settings));
  if (draw.per_tensor) settings.emplace_back("tessera.per_tensor_optimizer=true");
  EngineOptions options{.world = world};

  OptimizerPtr object;
  if (draw.owner == Owner::config) settings.push_back("optimizer=" + recipe_of(draw).section);
  if (draw.owner == Owner::factory) options.optimizer = recipe_of(draw).make;
  if (draw.owner == Owner::object) {
    options.optimizer = object =
        main_optimizer(draw, *model, draw.grouping == Grouping::own_groups);
  }
  add_groups(draw, *model, settings, options);
  if (const std::vector<at::Tensor> side = side_parameters(*model); !side.empty()) {
    options.optimizers.push_back({.name = "side",
                                  .params = side,
                                  .optimizer = OptimizerFactory(side_optimizer),
                                  .gradient_clipping = kSideClipping});
  }

  if (draw.schedule == Schedule::config) settings.emplace_back(kWarmup);
  if (draw.schedule == Schedule::function) options.scheduler = ScheduleFunction(fading);
  if (draw.schedule == Schedule::factory) options.scheduler = SchedulerFactory(step_lr);
  if (draw.schedule == Schedule::object) options.scheduler = step_lr(*object);

  set_frozen(*model, [](const BlockDraw& block) { return block.frozen && !block.thaws_at; });
  std::ostringstream thawing;
  for (size_t i = 0; i < draw.blocks.size(); ++i) {
    if (const auto until = draw.blocks[i].thaws_at) {
      thawing << "{match: 'b" << i << "', until: " << *until << "},";
    }
  }
  settings.push_back(c10::str("tessera.freeze=[", thawing.str(), "]"));
  return leg.mode.engine(model, settings, options);
}

PlainRun train_plainly(const Draw& draw, SumOrder order) {
  PlainRun run{std::make_shared<DrawnNet>(draw, 0), {}};
  DrawnNet copy(draw, 0);
  // As in DeepSpeed, the masters start from the rounded weights.
  for (const at::Tensor& each : run.model->parameters()) each.data().copy_(each.to(draw.dtype));
  const OptimizerPtr main = main_optimizer(draw, *run.model, /*grouped=*/true);
  const OptimizerPtr side = side_optimizer({side_parameters(*run.model)});
  std::vector<double> rates;
  for (const auto& group : main->param_groups()) rates.push_back(group.options().get_lr());
  const auto scheduler = step_lr(*main);

  int64_t updates = 0;
  for (int64_t step = 0; step < draw.steps; ++step) {
    set_frozen(copy, [&](const BlockDraw& block) {
      return block.frozen && (!block.thaws_at || updates < *block.thaws_at);
    });
    if (step == draw.edited_step) {
      for (const at::Tensor& each : run.model->edited_parameters().values()) each.data().mul_(0.5);
    }
    if (step == draw.reset_step) {
      const OptimizerPtr fresh = main_optimizer(draw, *run.model, /*grouped=*/true);
      for (const at::Tensor& each : run.model->edited_parameters().values()) {
        side->state().erase(each.unsafeGetTensorImpl());
        main->state().erase(each.unsafeGetTensorImpl());
        const auto first = fresh->state().find(each.unsafeGetTensorImpl());
        if (first != fresh->state().end()) main->state()[first->first] = std::move(first->second);
      }
    }
    if (step == draw.paused_step) {
      for (const at::Tensor& each : copy.edited_parameters().values())
        each.set_requires_grad(false);
    }
    accumulate(draw, step, order, *run.model, copy);
    const double norm = clip(*main, draw.clipping);
    run.norms.push_back(norm == 0 ? std::nan("") : norm);
    if (std::isnan(run.norms.back())) continue;
    if (draw.schedule == Schedule::config || draw.schedule == Schedule::function) {
      const double share = draw.schedule == Schedule::config ? warming(updates) : fading(updates);
      for (size_t i = 0; i < rates.size(); ++i) {
        main->param_groups()[i].options().set_lr(rates[i] * share);
      }
    }
    main->step();
    clip(*side, kSideClipping);
    side->step();
    if (draw.schedule == Schedule::factory || draw.schedule == Schedule::object) scheduler->step();
    ++updates;
  }
  return run;
}

}  // namespace tessera::testing
