#include <sstream>

#include "tests/engine/every_mode.h"
#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

torch::optim::OptimizerParamGroup group_of(std::vector<at::Tensor> parameters, double lr,
                                           double decay = 0.01) {
  return {std::move(parameters),
          std::make_unique<torch::optim::AdamWOptions>(gentle_adamw().lr(lr).weight_decay(decay))};
}

OptimizerPtr adamw_over(const Groups& groups) {
  return std::make_shared<torch::optim::AdamW>(groups, gentle_adamw());
}

/// Options that give the engine AdamW from the config, a factory or an object.
EngineOptions adamw_from(const std::string& source, const Groups& groups) {
  EngineOptions options;
  if (source == "factory") options.optimizer = adamw_over;
  if (source == "object") options.optimizer = adamw_over(groups);
  return options;
}

TEST(Groups, ThatAnOptimizerLeavesOutGetAWarningWhateverItsSource) {
  const OptimizerFactory first_only = [](const Groups& groups) { return adamw_over({groups[0]}); };
  const auto log_of = [](const ModulePtr& model, const OptimizerSource& optimizer) {
    Log log;
    Mode().engine(model, {"tessera.param_groups=[{kinds: ['bias']}]"},
                  {.optimizer = optimizer, .log = log.sink()});
    return log.text;
  };
  const auto model = seeded<Mlp>(0);
  EXPECT_THAT(log_of(model, adamw_over({group_of({model->layers[0]->bias}, 0.1)})),
              HasSubstr("are in no optimizer"));
  EXPECT_THAT(log_of(seeded<Mlp>(0), first_only), HasSubstr("are in no optimizer"));
  EXPECT_THAT(log_of(seeded<Mlp>(0), adamw_over), Not(HasSubstr("are in no optimizer")));
}

TEST(Groups, ThatSelectNothingGetAWarning) {
  Log log;
  Mode().engine(seeded<Mlp>(0), {"tessera.param_groups=[{lr_mult: 0}]"}, {.log = log.sink()});
  EXPECT_THAT(log.text, HasSubstr("group 0 of the optimizer selects no parameter"));
}

// F14
TEST(Groups, KeepTheirPlacesWhenEmptyOrFrozen) {
  const auto build = [] {
    auto net = seeded<Mlp>(0, std::vector<int64_t>{7, 5, 3});
    for (const at::Tensor& each : net->layers[1]->parameters()) each.set_requires_grad(false);
    return net;
  };
  const auto three_groups = [](const Mlp& net) {
    return Groups{group_of({}, 0.1), group_of(net.layers[0]->parameters(), 0.002),
                  group_of(net.layers[1]->parameters(), 0.3)};
  };
  for_every_mode([&](const Mode& mode) {
    for (const std::string source : {"config", "factory", "object"}) {
      const auto model = build();
      EngineOptions options = adamw_from(source, three_groups(*model));
      if (source != "object") {
        options.parameter_groups = {{.lr = 0.1},
                                    {.match = {"0"}, .lr = 0.002},
                                    {.params = model->layers[1]->parameters(), .lr = 0.3}};
      }
      Engine engine =
          mode.engine(model, {"scheduler={type: 'ExponentialLR', params: {gamma: 0.5}}"}, options);
      const auto plain = build();
      Reference reference(plain, 1, adamw_over(three_groups(*plain)));
      reference.after_update = [&] {
        auto& middle = reference.optimizer->param_groups()[1].options();
        middle.set_lr(middle.get_lr() / 2);
      };
      expect_parity(engine, *model, reference, 2);
      EXPECT_THAT(engine.get_lr(), ElementsAre(0.025, 0.0005, 0.075)) << source;
    }
  });
}

// F15
TEST(Groups, MayHoldOnlyAScalarOrAnEmptyWeight) {
  for_every_mode([](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const std::string groups =
        "tessera.param_groups=[{match: ['scalar'], lr_mult: 0}, {match: ['empty']}]";
    const auto model = seeded<Oddities>(0);
    Engine first = mode.engine(model, {groups});
    train(first, *model, 2);
    first.save_checkpoint(folder.path());
    Engine engine = mode.engine(seeded<Oddities>(1), {groups});
    engine.load_checkpoint(folder.path());
    const StateDict state = engine.state_dict();
    EXPECT_TRUE(identical(state, first.state_dict()));
    EXPECT_TRUE(near(state["scalar"], at::scalar_tensor(1.5), 0));
    EXPECT_THAT(state["empty"].sizes().vec(), ElementsAre(0, 8));
    EXPECT_EQ(engine.get_optimizer_state("empty")["step"].item<int64_t>(), 2);
  });
}

struct Block : Net {
  Block() {
    register_module("embed", embed);
    register_module("norm", norm);
    register_module("head", head);
  }
  at::Tensor loss(const Batch& batch) override {
    return (head(norm(embed(batch.tokens(9, {4})))) - 1).square().mean();
  }
  torch::nn::Embedding embed{9, 6};
  torch::nn::LayerNorm norm{torch::nn::LayerNormOptions({6})};
  torch::nn::Linear head{6, 5};
};

TEST(Groups, FollowTheFirstRuleThatFitsWithCodeBeforeTheConfig) {
  for_each({.stages = {1, 3}}, [](const Mode& mode) {
    for (const std::string source : {"config", "factory", "object"}) {
      SCOPED_TRACE(source);
      const auto model = seeded<Block>(0);
      Log log;
      EngineOptions options = adamw_from(source, one_group(*model));
      options.parameter_groups = {{.match = {"head.b*"}, .lr = 0.004}};
      options.log = log.sink();
      Engine engine =
          mode.engine(model,
                      {"tessera.param_groups=[{kinds: ['bias', 'norm'], weight_decay: 0}, "
                       "{match: ['*.weight'], kinds: ['embedding'], lr_mult: 2, decay_mult: 50}, "
                       "{match: ['haed.weight']}]"},
                      options);
      EXPECT_THAT(
          log.text,
          HasSubstr("\"haed.weight\" fits no parameter; the nearest names are head.weight"));
      std::ostringstream table;
      table << engine.parameter_table();
      EXPECT_THAT(table.str(),
                  ::testing::ContainsRegex("embed.weight +main +[0-9] +0.002 +0.5 +yes"));
      const auto plain = seeded<Block>(0);
      Reference reference(plain, 1,
                          adamw_over({group_of({plain->head->bias}, 0.004),
                                      group_of(plain->norm->parameters(), 0.001, 0),
                                      group_of({plain->embed->weight}, 0.002, 0.5),
                                      group_of({plain->head->weight}, 0.001)}));
      expect_parity(engine, *model, reference, 5);
    }
  });
}

TEST(Groups, KeepTheirRatioToTheOptimizersRateUnderAScheduleThatNamesItsPeak) {
  for (const char* section :
       {"{type: 'WarmupLR', params: {warmup_num_steps: 2, warmup_max_lr: 0.01}}",
        "{type: 'WarmupDecayLR', params: {warmup_num_steps: 2, warmup_max_lr: 0.01, "
        "total_num_steps: 9}}",
        "{type: 'OneCycle', params: {cycle_min_lr: 0, cycle_max_lr: 0.01, "
        "cycle_first_step_size: 3}}"}) {
    SCOPED_TRACE(section);
    const auto model = seeded<Mlp>(0);
    Log log;
    Engine engine = Mode().engine(model, {c10::str("scheduler=", section)},
                                  {.parameter_groups = {{.match = {"0.weight"}, .lr_mult = 3},
                                                        {.match = {"0.bias"}, .lr = 0},
                                                        {.match = {"1.bias"}, .lr = 1e-5}},
                                   .log = log.sink()});
    train(engine, *model, 3);
    engine.add_parameter_group({.match = {"2"}, .lr = 2e-4, .lr_mult = 2});
    EXPECT_THAT(engine.get_lr(),
                ::testing::Pointwise(DoubleNear(1e-15), {0.03, 0.0, 1e-4, 0.01, 4e-3}));
    EXPECT_TRUE(near(engine.get_parameter("0.bias"), seeded<Mlp>(0)->layers[0]->bias, 0));
    EXPECT_THAT(log.text, Not(HasSubstr("has the rate")));
  }
}

TEST(Groups, PeakInProportionUnderMuonAndAtTheirOwnRateWhereTheOptimizerHasNone) {
  const auto peaks = [](const std::string& optimizer, const std::string& groups) {
    const auto model = seeded<Mlp>(0);
    Engine engine = Mode().engine(
        model,
        {"optimizer=" + optimizer, "tessera.param_groups=" + groups,
         "scheduler={type: 'WarmupLR', params: {warmup_num_steps: 2, warmup_max_lr: 0.01}}"});
    train(engine, *model, 2);
    return engine.get_lr();
  };
  EXPECT_THAT(peaks("{type: 'Muon', params: {lr: 0.01, muon_lr: 0.04}}", "[]"),
              ElementsAre(0.04, 0.01));
  EXPECT_THAT(peaks("{type: 'Adam', params: {lr: 0}}", "[{match: ['0'], lr: 1e-5}]"),
              ElementsAre(1e-5, 0.01));
}

TEST(Groups, GetAWarningOnlyWhereAScheduleDoesNotFollowTheirRates) {
  const auto log_of = [](const std::string& section, const char* pattern = "0") {
    Log log;
    Mode().engine(seeded<Mlp>(0), {"scheduler=" + section},
                  {.parameter_groups = {{.match = {pattern}, .lr = 1e-5}}, .log = log.sink()});
    return log.text;
  };
  for (const char* section :
       {"{type: 'WarmupLR'}", "{type: 'WarmupLR', params: {warmup_max_lr: [1, 2]}}",
        "{type: 'WarmupCosineLR', params: {total_num_steps: 2000}}"}) {
    EXPECT_THAT(log_of(section), Not(HasSubstr("rate"))) << section;
  }
  EXPECT_THAT(log_of("{type: 'LRRangeTest'}"), HasSubstr("one rate for all"));
  EXPECT_THAT(log_of("{type: 'WarmupLR', params: {warmup_min_lr: 1e-4, warmup_max_lr: 1e-3}}"),
              HasSubstr("peaks at 1e-05, below the 0.0001"));
  EXPECT_THAT(log_of("{type: 'WarmupLR', params: {warmup_max_lr: 1e-5}}", "*"),
              HasSubstr("peaks at 1e-07"));
}

TEST(Groups, RefuseAParameterThatIsInTwo) {
  const auto model = seeded<Mlp>(0);
  const std::vector<at::Tensor> bias{model->layers[0]->bias};
  EXPECT_THAT(
      refusal([&] {
        Mode().engine(model, {}, {.parameter_groups = {{.params = bias}, {.params = bias}}});
      }),
      HasSubstr("\"0.bias\" is in both group 0 and parameter group 1"));
  EXPECT_THAT(
      refusal([&] {
        Mode().engine(model, {}, {.optimizer = adamw_over({{model->parameters()}, {bias}})});
      }),
      HasSubstr("\"0.bias\" is in group 0 of the optimizer and again in group 1"));
  const EngineOptions two{
      .optimizer = adamw_over(one_group(*model)),
      .optimizers = {{.name = "extra", .params = bias, .optimizer = adamw_over}}};
  EXPECT_THAT(refusal([&] { Mode().engine(model, {}, two); }),
              HasSubstr("\"0.bias\" belongs to both"));
}

TEST(Groups, UpdateATiedWeightOnceThoughParametersListsItTwice) {
  const auto model = seeded<Oddities>(0);
  Log log;
  Engine engine = Mode{.stage = 2}.engine(
      model, {}, {.optimizer = adamw_over({{model->parameters()}}), .log = log.sink()});
  EXPECT_THAT(log.text, HasSubstr("lists \"tied\" twice"));
  Reference reference(seeded<Oddities>(0));
  expect_parity(engine, *model, reference, 3);
}

void set_trains(const torch::nn::Module& module, bool trains) {
  for (const at::Tensor& each : module.parameters()) each.set_requires_grad(trains);
}

// F19
TEST(Freezing, EndsInMidRunWithANewGroupByEitherRoute) {
  for_every_mode([](const Mode& mode) {
    for (const bool by_hand : {false, true}) {
      const auto start = [] {
        const auto net = seeded<Mlp>(0, std::vector<int64_t>{7, 5, 3});
        set_trains(*net->layers[0], false);
        return std::pair(net, adamw_over({{net->layers[1]->parameters()}}));
      };
      const auto extend = [](Mlp& net, torch::optim::Optimizer& optimizer) {
        set_trains(*net.layers[0], true);
        optimizer.add_param_group(group_of(net.layers[0]->parameters(), 0.005));
      };
      const auto [model, optimizer] = start();
      const auto [plain, plain_optimizer] = start();
      Engine engine = mode.engine(model, {}, {.optimizer = optimizer});
      Reference reference(plain, 1, plain_optimizer);
      expect_parity(engine, *model, reference, 3);
      if (by_hand) {
        extend(*model, *optimizer);
      } else {
        engine.unfreeze({"0"});
        engine.add_parameter_group({.match = {"0"}, .lr = 0.005});
      }
      extend(*plain, *plain_optimizer);
      expect_parity(engine, *model, reference, 3);
    }
  });
}

TEST(Freezing, LastsUntilTheUpdateThatTheConfigOrTheCodeNames) {
  for_each({.accumulations = {2}}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model, {"tessera.freeze=[{match: ['0.*'], until: 2}]"});
    const auto plain = seeded<Mlp>(0);
    Reference reference(plain, 2);
    for (int update = 0; update < 7; ++update) {
      if (update == 3) engine.freeze({"2"}, {.until_update = 5});
      set_trains(*plain->layers[0], update >= 2);
      set_trains(*plain->layers[2], update < 3 || update >= 5);
      expect_parity(engine, *model, reference, 1);
    }
    EXPECT_THAT(refusal([&] { engine.freeze({"3.weight"}); }), HasSubstr("fits no parameter"));
  });
}

TEST(ANewGroup, JoinsTheScheduleWhereItStands) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode().engine(model, {"scheduler={type: 'ExponentialLR', params: {gamma: 0.5}}"});
  train(engine, *model, 2);
  engine.add_parameter_group({.kinds = {ParameterKind::bias}, .lr_mult = 8});
  EXPECT_THAT(engine.get_lr(), ElementsAre(2.5e-4, 2e-3));
  EXPECT_EQ(engine.parameter_table()[1].group, 1);
  EXPECT_EQ(engine.get_optimizer_state("0.bias")["step"].item<int64_t>(), 2);
}

}  // namespace
}  // namespace tessera::testing
