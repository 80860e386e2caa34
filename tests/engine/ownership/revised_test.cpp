// Runs that resume with other hyperparameters than they were saved with.

#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

using Settings = std::vector<std::string>;

class ARevisedRun : public ::testing::Test {
 protected:
  Engine start(const Settings& settings, EngineOptions options = {}) {
    options.log = log.sink();
    return Mode{.stage = 2}.engine(seeded<Mlp>(0), settings, options);
  }
  static void go_on(Engine& engine, int64_t steps) {
    train(engine, dynamic_cast<Mlp&>(*engine.module()), steps);
  }
  Engine resume(const Settings& settings, const EngineOptions& options = {}) {
    Engine engine = start(settings, options);
    engine.load_checkpoint(folder.path());
    return engine;
  }
  static auto rates_near(const std::vector<double>& rates) {
    return ::testing::Pointwise(DoubleNear(1e-15), rates);
  }

  TemporaryFolder folder = TemporaryFolder::shared();
  Log log;
};

TEST_F(ARevisedRun, TakesWhatTheUserChangedAndKeepsWhatTheProgramSet) {
  Engine first = start({});
  Reference reference(seeded<Mlp>(0));
  const auto options_of = [](torch::optim::Optimizer & optimizer) -> auto& {
    return static_cast<torch::optim::AdamWOptions&>(optimizer.param_groups()[0].options());
  };
  for (const OptimizerPtr& each : {first.optimizer(), reference.optimizer}) {
    options_of(*each).eps(0.01).lr(0.002);
  }
  go_on(first, 3);
  reference.train(3);
  first.save_checkpoint(folder.path());
  EXPECT_THAT(resume({}).get_lr(), ElementsAre(0.002));
  EXPECT_THAT(log.text, Not(HasSubstr("other hyperparameters")));

  Engine resumed = resume({"optimizer.params.lr=0.005", "optimizer.params.weight_decay=0.5",
                           "optimizer.params.betas=[0.5, 0.9]"});
  EXPECT_THAT(log.text, HasSubstr("the rate 0.005 instead of 0.001"));
  options_of(*reference.optimizer).lr(0.005).weight_decay(0.5).betas({0.5, 0.9});
  expect_parity(resumed, dynamic_cast<Mlp&>(*resumed.module()), reference, 3);
}

TEST_F(ARevisedRun, GoesOnAtTheRateThatItsScheduleWouldHaveReached) {
  const SchedulerFactory halving = [](torch::optim::Optimizer& its) {
    return std::make_shared<torch::optim::StepLR>(its, 1, 0.5);
  };
  const ScheduleFunction harmonic = [](int64_t update) {
    return 1 / static_cast<double>(1 + update);
  };
  const std::string rate = "optimizer.params.lr=0.004";
  struct Case {
    std::string section;
    SchedulerSource scheduler;
    std::string change;
  };
  const std::string warmup =
      "{type: 'WarmupLR', params: {warmup_num_steps: 5, warmup_max_lr: 0.01}}";
  const std::string cosine = "{type: 'CosineAnnealingLR', params: {T_max: 6, eta_min: 1e-4}}";
  const std::vector<Case> cases = {
      {"null", halving, rate},
      {"null", harmonic, rate},
      {"{type: 'WarmupCosineLR', params: {warmup_num_steps: 2, total_num_steps: 9}}", {}, rate},
      {cosine, {}, rate},
      {cosine, {}, "scheduler.params.T_max=20"},
      {warmup, {}, rate},
      {warmup, {}, "scheduler.params.warmup_max_lr=0.002"},
      {warmup, {}, "tessera.param_groups=[{match: ['0'], lr_mult: 3}, {kinds: ['bias'], lr: 0}]"}};
  for (const Case& each : cases) {
    SCOPED_TRACE(each.section + " with " + each.change);
    const auto run = [&](const Settings& settings) {
      Engine engine = start(settings, {.scheduler = each.scheduler});
      go_on(engine, 1);
      // Its rate follows the optimizer's, though only the saved run says so.
      if (each.change == rate) engine.add_parameter_group({.match = {"2"}, .lr_mult = 2});
      go_on(engine, 2);
      return engine;
    };
    Settings settings{"scheduler=" + each.section,
                      "tessera.param_groups=[{match: ['0'], lr: 1e-5}]"};
    const TemporaryFolder own = TemporaryFolder::shared();
    run(settings).save_checkpoint(own.path());
    settings.push_back(each.change);
    Engine expected = run(settings);
    Engine resumed = start(settings, {.scheduler = each.scheduler});
    resumed.load_checkpoint(own.path());
    for (int update = 0; update < 2; ++update) {
      EXPECT_THAT(resumed.get_lr(), rates_near(expected.get_lr()));
      for (Engine* engine : {&resumed, &expected}) go_on(*engine, 1);
    }
  }
}

TEST_F(ARevisedRun, IsToldWhereANamedPeakOverridesItsNewRate) {
  const std::string warmup = "scheduler={type: 'WarmupLR', params: {warmup_max_lr: 1e-3}}";
  Engine first = start({warmup});
  go_on(first, 1);
  first.save_checkpoint(folder.path());
  resume({warmup, "optimizer.params.lr=5e-4", "scheduler.params.warmup_max_lr=5e-4"});
  EXPECT_THAT(log.text, Not(HasSubstr("whatever its new rate")));
  resume({warmup, "optimizer.params.lr=5e-4"});
  EXPECT_THAT(log.text, HasSubstr("peaks at 0.001 whatever its new rate"));
}

TEST_F(ARevisedRun, KeepsARateThatTheProgramWroteUnderASchedule) {
  for (const char* section : {"scheduler={type: 'ExponentialLR', params: {gamma: 0.5}}",
                              "scheduler={type: 'WarmupLR'}"}) {
    const TemporaryFolder own = TemporaryFolder::shared();
    Engine first = start({section});
    go_on(first, 2);
    first.optimizer()->param_groups()[0].options().set_lr(0.25);
    first.save_checkpoint(own.path());
    Engine resumed = start({section});
    resumed.load_checkpoint(own.path());
    EXPECT_THAT(resumed.get_lr(), ElementsAre(0.25));
  }
  EXPECT_THAT(log.text, Not(HasSubstr("the scheduler of")));
}

TEST_F(ARevisedRun, TakesTheNewValuesOfAGroupThatItAddsBeforeLoading) {
  Engine first = start({});
  first.add_parameter_group({.match = {"2"}, .lr = 0.5, .weight_decay = 0.25});
  first.save_checkpoint(folder.path());
  Engine resumed = start({});
  resumed.add_parameter_group({.match = {"2"}, .lr = 0.125, .weight_decay = 0});
  resumed.load_checkpoint(folder.path());
  EXPECT_THAT(resumed.get_lr(), ElementsAre(1e-3, 0.125));
  EXPECT_EQ(resumed.parameter_table().back().weight_decay, 0);
}

TEST_F(ARevisedRun, TakesTheChangedOptionsOfOpaqueOptimizers) {
  struct OwnAdamW : torch::optim::AdamW {
    using AdamW::AdamW;
  };
  const auto own = [](double eps) {
    return EngineOptions{.optimizer = [eps](const Groups& groups) {
      return std::make_shared<OwnAdamW>(groups, gentle_adamw().eps(eps));
    }};
  };
  for (const bool configured : {false, true}) {
    // No update comes before the save, so a run that never stopped is the oracle.
    const TemporaryFolder saved = TemporaryFolder::shared();
    const auto build = [&](double eps) {
      return start({c10::str("optimizer={type: 'Lamb', params: {eps: ", eps, "}}")},
                   configured ? EngineOptions() : own(eps));
    };
    build(1e-6).save_checkpoint(saved.path());
    Engine resumed = build(0.1);
    resumed.load_checkpoint(saved.path());
    Engine expected = build(0.1);
    for (Engine* engine : {&resumed, &expected}) go_on(*engine, 2);
    EXPECT_TRUE(identical(resumed.state_dict(), expected.state_dict())) << configured;
  }
}

TEST_F(ARevisedRun, KeepsADecayThatItsOptionsDoNotSerialise) {
  const EngineOptions options{
      .optimizer =
          [](const Groups& groups) { return std::make_shared<Saving<Ranger>>(groups, 0.1); },
      .parameter_groups = {{.match = {"*"}, .weight_decay = 0.5}}};
  start({}, options).save_checkpoint(folder.path());
  EXPECT_EQ(resume({}, options).parameter_table()[0].weight_decay, 0.5);
}

}  // namespace
}  // namespace tessera::testing
