#include "tests/engine/every_mode.h"
#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

using torch::optim::Optimizer;
using torch::optim::StepLR;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

enum class From { none, config, function, factory, object, later };

std::string name_of(From from) {
  const std::array names = {"none", "config", "function", "factory", "object", "later"};
  return names.at(static_cast<size_t>(from));
}

/// Every source of optimizer has a rate of its own, and every source of scheduler a decay of its
/// own, so that the weights tell which of them was used.
double rate_from(From optimizer) { return 1e-3 / static_cast<int>(optimizer); }
double gamma_from(From scheduler) { return 1 - 0.1 * static_cast<int>(scheduler); }

class Cell : public ::testing::TestWithParam<std::tuple<From, From>> {
 protected:
  Engine initialize(const Mode& mode, const std::shared_ptr<Mlp>& model, Log& log) const {
    const double gamma = gamma_from(scheduler);
    const auto make = [rate = rate_from(optimizer)](const Groups& groups) {
      return std::make_shared<torch::optim::AdamW>(groups, gentle_adamw().lr(rate));
    };
    std::vector<std::string> settings;
    EngineOptions options{.log = log.sink()};
    if (optimizer != From::config) settings.emplace_back("optimizer=null");
    const OptimizerPtr object = optimizer == From::none
                                    ? std::make_shared<torch::optim::AdamW>(one_group(*model))
                                    : make(one_group(*model));
    if (optimizer == From::factory) options.optimizer = make;
    if (optimizer == From::object) options.optimizer = object;
    if (scheduler == From::config) {
      settings.push_back(
          c10::str("scheduler={type: 'ExponentialLR', params: {gamma: ", gamma, "}}"));
    } else if (scheduler == From::function) {
      options.scheduler = [gamma](int64_t update) { return std::pow(gamma, update); };
    } else if (scheduler == From::factory) {
      options.scheduler = [gamma](Optimizer& its) {
        return std::make_shared<StepLR>(its, 1, gamma);
      };
    } else if (scheduler == From::object) {
      options.scheduler = std::make_shared<StepLR>(*object, 1, gamma);
    }
    Engine engine = mode.engine(model, settings, options);
    if (scheduler == From::later) {
      engine.set_scheduler(std::make_shared<StepLR>(*engine.optimizer(), 1, gamma));
    }
    return engine;
  }

  /// What the error must say, if the cell is refused.
  std::optional<std::string> reason() const {
    if (optimizer == From::none && scheduler == From::later) return "has no optimizer";
    if (optimizer == From::none && scheduler != From::none) return "but no optimizer; add an";
    if (scheduler != From::object || optimizer == From::object) return {};
    return "pass a scheduler factory instead, or build the scheduler on *engine.optimizer() after "
           "initialize and call engine.set_scheduler";
  }

  void check(const Mode& mode) const {
    const auto model = seeded<Mlp>(0);
    Log log;
    if (reason()) {
      EXPECT_THAT(refusal([&] { initialize(mode, model, log); }), HasSubstr(*reason()));
      return;
    }
    Engine engine = initialize(mode, model, log);
    Reference reference(seeded<Mlp>(0), mode.accumulation);
    if (optimizer == From::none) {
      EXPECT_THAT(log.text, HasSubstr("optimizer: none, so forward only"));
      const at::Tensor loss =
          engine.forward([&] { return model->loss({.device = mode.device()}); });
      EXPECT_TRUE(near(loss, reference.model->loss({})));
      EXPECT_THAT(refusal([&] { engine.backward(loss); }), HasSubstr("runs forward only"));
      return;
    }
    EXPECT_THAT(log.text, ::testing::ContainsRegex(
                              "optimizer: .*" + name_of(optimizer) + ".*; scheduler: .*" +
                              name_of(scheduler == From::later ? From::none : scheduler)));
    auto& options = reference.optimizer->param_groups()[0].options();
    options.set_lr(rate_from(optimizer));
    StepLR plain(*reference.optimizer, 1, gamma_from(scheduler));
    // LibTorch's StepLR leaves the rate alone in its first step, and torch.optim's does not.
    if (scheduler == From::config || scheduler == From::function) plain.step();
    reference.after_update = [&] { plain.step(); };
    expect_parity(engine, *model, reference, 8);
    EXPECT_THAT(engine.get_lr(), ElementsAre(DoubleNear(options.get_lr(), 1e-12)));
  }

  From optimizer = std::get<0>(GetParam());
  From scheduler = std::get<1>(GetParam());
};

TEST_P(Cell, GivesLibTorchsWeightsOrSaysWhatToDo) {
  const auto body = [this](const Mode& mode) { check(mode); };
  for_each({.offloads = {Offload::none, Offload::cpu}, .accumulations = {2}}, body);
  for_each({.stages = {2, 3}, .offloads = {Offload::cpu}, .places = {Place::late}}, body);
}

INSTANTIATE_TEST_SUITE_P(
    Ownership, Cell,
    ::testing::Combine(::testing::Values(From::none, From::config, From::factory, From::object),
                       ::testing::Values(From::none, From::config, From::function, From::factory,
                                         From::object, From::later)),
    [](const auto& cell) {
      return name_of(std::get<0>(cell.param)) + "_" + name_of(std::get<1>(cell.param));
    });

// F11
TEST(Ownership, LetsAnArgumentWinOverTheConfigAndSaysSo) {
  const auto model = seeded<Mlp>(0);
  const auto sgd = std::make_shared<torch::optim::SGD>(model->parameters(), 0.5);
  Log log;
  Engine engine = Mode().engine(
      model, {"scheduler={type: 'WarmupLR', params: {warmup_max_lr: 'auto'}}"},
      {.optimizer = sgd, .scheduler = [](int64_t /*update*/) { return 0.5; }, .log = log.sink()});
  EXPECT_EQ(engine.optimizer(), sgd);
  EXPECT_THAT(engine.get_lr(), ElementsAre(0.25));
  EXPECT_THAT(log.text, AllOf(HasSubstr("gives way to the optimizer passed in code"),
                              HasSubstr("gives way to the scheduler passed in code")));
}

// F12
TEST(Ownership, RefusesAnOptimizerOverAnotherModelAndLeavesTheModelWhole) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    auto stranger = std::make_shared<torch::optim::SGD>(seeded<Mlp>(0)->parameters(), 0.1);
    for (const OptimizerSource& source :
         {OptimizerSource(stranger),
          OptimizerSource([&](const Groups& /*ignored*/) { return stranger; })}) {
      EXPECT_THAT(refusal([&] { mode.engine(model, {}, {.optimizer = source}); }),
                  HasSubstr("shape [5, 7] that is no parameter of the engine's modules"));
      EXPECT_TRUE(near(model->loss({}), seeded<Mlp>(0)->loss({}), 0));
    }
  });
}

// F12. `initialize` moves and casts the tensors that the optimizer was built on.
TEST(Ownership, LetsAnOptimizerThatWasBuiltFirstTrainTheLiveWeights) {
  const auto body = [](const Mode& mode) {
    const auto model = std::make_shared<Probe>(std::vector<int64_t>{64});
    Engine engine = mode.engine(
        model, {}, {.optimizer = std::make_shared<torch::optim::SGD>(model->parameters(), 0.25)});
    engine.backward(engine.forward([&] { return model->loss({at::ones({64})}); }));
    engine.step();
    const at::Tensor live = engine.forward([&] { return model->weights[0].clone(); });
    EXPECT_TRUE(near(live, at::full({64}, 0.75), 0));
  };
  for_every_mode(body, 1, at::kBFloat16);
}

TEST(Ownership, RefusesAStraySchedulerAndAForcedCpuOptimizer) {
  const auto model = seeded<Mlp>(0);
  const auto sgd = std::make_shared<torch::optim::SGD>(model->parameters(), 0.1);
  torch::optim::SGD other(model->parameters(), 0.1);
  for (const SchedulerSource& stray : {SchedulerSource(std::make_shared<StepLR>(other, 1)),
                                       SchedulerSource(std::make_shared<Plateau>(other))}) {
    EXPECT_THAT(refusal([&] { Mode().engine(model, {}, {.optimizer = sgd, .scheduler = stray}); }),
                HasSubstr("bound to another optimizer"));
  }
  const Mode offloaded{.stage = 2, .offload = Offload::cpu};
  EXPECT_THAT(refusal([&] {
                offloaded.engine(model, {"zero_force_ds_cpu_optimizer=true"}, {.optimizer = sgd});
              }),
              HasSubstr("remove that key"));
}

TEST(Schedulers, OnAPlateauFollowTheMeanOfTheRanksMetrics) {
  const auto model = seeded<Mlp>(0);
  const auto make = [](Optimizer& its) {
    return std::make_shared<Plateau>(its, Plateau::min, 0.5F, 0);
  };
  Engine engine = Mode{.stage = 2}.engine(model, {}, {.scheduler = make});
  Reference reference(seeded<Mlp>(0));
  const auto plain = make(*reference.optimizer);
  for (const double metric : {3, 2, 4, 1, 5}) {
    expect_parity(engine, *model, reference, 2);
    engine.step_scheduler(metric + 10 * metric * (rank() - (world_size() - 1) / 2.0));
    plain->step(static_cast<float>(metric));
  }
  EXPECT_THAT(engine.get_lr(), ElementsAre(2.5e-4));
  engine.set_scheduler({});
  EXPECT_THAT(refusal([&] { engine.step_scheduler(1); }), HasSubstr("has no ReduceLROnPlateau"));
}

TEST(Schedulers, CanCycleTheMomentum) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode().engine(model, {"scheduler={type: 'OneCycle', params: {cycle_min_lr: 1e-4, "
                                        "cycle_max_lr: 1e-3, cycle_first_step_size: 4}}"});
  Reference reference(seeded<Mlp>(0));
  auto& options =
      static_cast<torch::optim::AdamWOptions&>(reference.optimizer->param_groups()[0].options());
  std::set<double> momenta;
  for (int step = 0; step < 6; ++step) {
    options.lr(engine.get_lr()[0]).betas({engine.get_mom()[0], 0.999});
    momenta.insert(engine.get_mom()[0]);
    expect_parity(engine, *model, reference, 1);
  }
  EXPECT_GT(momenta.size(), 3);
}

TEST(Registration, LetsTheConfigNameAUsersOptimizerAndScheduler) {
  register_optimizer("Ranger", [](const Groups& groups, const Config& params) {
    return std::make_shared<Ranger>(groups, params.get<double>("rate"));
  });
  register_scheduler("Harmonic",
                     [](Optimizer& /*optimizer*/, const Config& params) -> SchedulerSource {
                       return [k = params.get<double>("k")](int64_t update) {
                         return k / (k + static_cast<double>(update));
                       };
                     });
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model, {"optimizer={type: 'Ranger', params: {rate: 0.01}}",
                                        "scheduler={type: 'Harmonic', params: {k: 2}}"});
    const auto plain = seeded<Mlp>(0);
    Reference reference(plain, 1, std::make_shared<Ranger>(one_group(*plain), 0.01));
    reference.after_update = [&] {
      reference.optimizer->param_groups()[0].options().set_lr(
          0.02 / (2.0 + static_cast<double>(reference.next_step)));
    };
    expect_parity(engine, *model, reference, 8);
  });
}

}  // namespace
}  // namespace tessera::testing
