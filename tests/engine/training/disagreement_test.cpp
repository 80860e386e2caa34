#include "tests/engine/every_mode.h"
#include "tests/engine/harness/optimizers.h"
#include "tests/engine/harness/parity.h"

namespace tessera::testing {
namespace {

class Disagreement : public ::testing::Test {
 protected:
  /// What a rank passes to `initialize`.
  struct Arguments {
    std::shared_ptr<Mlp> model = seeded<Mlp>(0, std::vector<int64_t>{3, 4});
    std::vector<std::string> settings = {};
    EngineOptions options = {};
  };

  void SetUp() override { SKIP_UNLESS(world_size() > 1); }

  /// What every rank is told when `change` sets rank 1 apart.
  static std::string told(const std::function<void(Arguments&, bool odd)>& change) {
    Arguments its;
    change(its, rank() == 1);
    std::string message =
        refusal<PeerError>([&] { Mode{.stage = 3}.engine(its.model, its.settings, its.options); });
    EXPECT_TRUE(its.model->layers[0]->weight.isfinite().all().item<bool>());
    return message;
  }

  static std::string told_of(const std::function<void(Arguments&)>& change) {
    return told([&](Arguments& its, bool odd) {
      if (odd) change(its);
    });
  }
};

TEST_F(Disagreement, OnATensorsShapeIsAnErrorOnEveryRank) {
  EXPECT_THAT(
      refusal<PeerError>([] { World::from_environment().all_reduce(at::ones({rank() + 1})); }),
      AllOf(HasSubstr("Float[1]"), HasSubstr("Float[2]")));
}

// F41
TEST_F(Disagreement, OnTheNumberOfBatchesIsAnErrorOnEveryRank) {
  const auto body = [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    const std::string message = refusal<PeerError>([&] {
      for (int batch = 0; batch < (rank() == 0 ? 5 : 4); ++batch) {
        run_batch(engine, *model);
        engine.step();
      }
      engine.world().barrier();
    });
    EXPECT_THAT(message, AllOf(HasSubstr("rank 1 is at World::barrier"),
                               HasSubstr("same number of batches")));
  };
  for_every_mode(body);
  for_each({.accumulations = {3}}, body);
}

// From its second time on, a forward at stage 3 starts before it has heard from the other ranks.
TEST_F(Disagreement, WithAForwardThatHasStartedLeavesTheRanksInStep) {
  for_each({.stages = {3}, .places = {Place::cpu, Place::late}}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Mlp>(0));
    const auto forward = [&] {
      return engine.forward([&] { return model->loss(next_batch(engine)); });
    };
    expect_parity(engine, *model, reference, 2);

    EXPECT_THAT(
        refusal<PeerError>([&] { rank() == 1 ? engine.world().barrier() : void(forward()); }),
        AllOf(HasSubstr("rank 0 is at Engine::forward"), HasSubstr("1 is at World::barrier")));
    expect_parity(engine, *model, reference, 2);

    EXPECT_THAT(refusal<Error>([&] { rank() == 1 ? engine.backward({}) : void(forward()); }),
                HasSubstr("the loss must be one number"));
    expect_parity(engine, *model, reference, 2);

    const at::Tensor expected = forward();
    {
      const at::AutoGradMode with_gradients(rank() != 1);
      EXPECT_TRUE(near(forward().detach(), expected.detach(), 0));
    }
    expect_parity(engine, *model, reference, 2);
  });
}

TEST_F(Disagreement, WithARankThatHasLeftItsEngineBehindLeavesTheWorldWhole) {
  const World world = World::from_environment();
  for_each({.stages = {3}, .places = {Place::cpu, Place::late}}, [&](const Mode& mode) {
    const std::string message = refusal<PeerError>([&] {
      {
        const auto model = seeded<Mlp>(0);
        Engine engine = mode.engine(model);
        train(engine, *model, rank() == 1 ? 3 : 4);
      }
      world.barrier();
    });
    EXPECT_THAT(message, HasSubstr("while rank 1 is at World::barrier"));
    EXPECT_EQ(world.all_reduce(1), world_size());
  });
}

TEST_F(Disagreement, OnWhenToDestroyAnotherEngineIsNone) {
  const auto model = seeded<Mlp>(0);
  const auto teacher = seeded<Mlp>(1);
  Engine engine = Mode{.stage = 3}.engine(model);
  std::optional<Engine> other = Mode{.stage = 3}.engine(teacher);
  for (int time = 0; time < 3; ++time) {
    engine.forward([&] { return teacher->loss(next_batch(engine)); });
  }
  if (rank() == 0) other.reset();
  Reference reference(seeded<Mlp>(0));
  expect_parity(engine, *model, reference, 3);
}

TEST_F(Disagreement, OnTheWindowIsAnErrorBeforeAnythingMoves) {
  const std::vector<std::function<void(Engine&)>> slips = {
      [](Engine& engine) { engine.zero_grad(); },
      [](Engine& engine) { engine.close_accumulation_window(); }};
  for_each({.accumulations = {3}}, [&](const Mode& mode) {
    for (const auto& slip : slips) {
      const auto model = seeded<Mlp>(0);
      Engine engine = mode.engine(model);
      run_batch(engine, *model);
      engine.step();
      if (rank() == 1) slip(engine);
      EXPECT_THAT(refusal<PeerError>([&] { train(engine, *model, 1); }), HasSubstr("while rank 1"));
      EXPECT_TRUE(same_weights(engine.state_dict(), *seeded<Mlp>(0), 0));
    }
  });
}

TEST_F(Disagreement, OnTheConfigIsNamedByKey) {
  for (const std::string setting :
       {"zero_optimization.stage=1", "optimizer.params.lr=0.5", "bf16.enabled=true",
        "gradient_accumulation_steps=7", "tessera.freeze=[{match: ['0']}]"}) {
    EXPECT_THAT(told_of([&](Arguments& its) { its.settings = {setting}; }),
                AllOf(HasSubstr("ranks 0 and 1 have different configs"),
                      HasSubstr(setting.substr(0, setting.find('=')))));
  }
}

TEST_F(Disagreement, OnTheModelIsNamedByTensor) {
  EXPECT_THAT(told_of([](Arguments& its) {
                its.model = seeded<Mlp>(0, std::vector<int64_t>{3, 5});
              }),
              HasSubstr("0.weight [4, 3] where rank 1 has parameter 0.weight [5, 3]"));
  EXPECT_THAT(told_of([](Arguments& its) { its.model->layers[0]->bias.set_requires_grad(false); }),
              HasSubstr("where rank 1 has parameter 0.bias [4] frozen"));
  EXPECT_THAT(told_of([](Arguments& its) { its.model->register_buffer("mask", at::ones({2})); }),
              HasSubstr("rank 0 has nothing more where rank 1 has buffer mask [2] Float"));
  EXPECT_THAT(told([](Arguments& its, bool odd) {
                its.model->register_parameter(odd ? "gain" : "scale", at::ones({2}));
              }),
              HasSubstr("parameter scale [2] where rank 1 has parameter gain [2]"));
  EXPECT_THAT(told([](Arguments& its, bool odd) {
                its.model->register_buffer("mask", at::ones({2}, odd ? at::kLong : at::kFloat));
              }),
              HasSubstr("mask [2] Float where rank 1 has buffer mask [2] Long"));
  EXPECT_THAT(told([](Arguments& its, bool odd) {
                const at::Tensor& bias = its.model->layers[0]->bias;
                its.model->register_parameter("tied", odd ? bias.detach().clone() : bias);
              }),
              HasSubstr("parameter tied = 0.bias [4] where rank 1 has parameter tied [4]"));
}

TEST_F(Disagreement, OnAParametersDtypeIsAWarningAndRankZerosValuesCount) {
  const auto model = seeded<Mlp>(0);
  if (rank() == 1) model->layers[1]->to(at::kBFloat16);
  Log log;
  Engine engine = Mode{.stage = 3}.engine(model, {}, {.log = log.sink()});
  EXPECT_THAT(log.text,
              HasSubstr("1.weight as Float where rank 1 has parameter 1.weight as BFloat16"));
  Reference reference(seeded<Mlp>(0));
  expect_parity(engine, *model, reference, 2);
}

TEST_F(Disagreement, OnTheOptimizersOrTheirGroupsIsNamed) {
  const auto make = [](bool odd, const Groups& groups) -> OptimizerPtr {
    if (odd) return std::make_shared<PlainLamb>(groups, 0.01);
    return std::make_shared<Ranger>(groups, 0.01);
  };
  const auto names_both = AllOf(HasSubstr("Ranger"), HasSubstr("PlainLamb"));
  EXPECT_THAT(told([&](Arguments& its, bool odd) {
                its.options.optimizer = make(odd, one_group(*its.model));
              }),
              names_both);
  EXPECT_THAT(told([&](Arguments& its, bool odd) {
                its.options.optimizer = [&make, odd](const Groups& groups) -> OptimizerPtr {
                  if (!odd) return std::make_shared<torch::optim::SGD>(groups, 0.01);
                  return make(odd, groups);
                };
              }),
              AllOf(HasSubstr("SGD"), HasSubstr("PlainLamb")));
  EXPECT_THAT(told([](Arguments& its, bool odd) {
                its.options.parameter_groups = {{.match = {odd ? "0.bias" : "0.weight"}}};
              }),
              HasSubstr("whether \"0.weight\" trains, or in which group"));
  EXPECT_THAT(told([](Arguments& its, bool odd) {
                its.options.parameter_groups = {{.match = {"0.bias"}, .lr = odd ? 0.5 : 0.25}};
              }),
              HasSubstr("different hyperparameters in group 0"));
  EXPECT_THAT(told([](Arguments& its, bool odd) {
                const std::vector<at::Tensor> weight{its.model->layers[0]->weight};
                its.options.optimizer = std::make_shared<torch::optim::SGD>(
                    odd ? weight : its.model->parameters(), 0.1);
              }),
              HasSubstr("rank 0 has 0.bias in the optimizer where rank 1 has nothing more"));
}

TEST_F(Disagreement, OnTheDecayOfAnEmaIsAnError) {
  Engine engine = Mode{.stage = 1}.engine(seeded<Mlp>(0));
  Ema ema(engine, rank() == 1 ? 0.99999995 : 0.9999999);
  EXPECT_THAT(refusal<PeerError>([&] { ema.update(); }), HasSubstr("the decay 0.99999995"));
}

TEST_F(Disagreement, OnWhichRanksDeferTheirModelLeavesThemInStepAfterARefusal) {
  const auto build = [] { return seeded<Mlp>(0, std::vector<int64_t>{300, 300}); };
  const auto refusing = [](const Groups& /*groups*/) -> OptimizerPtr { throw UsageError("no"); };
  refusal([&] {
    Mode{.stage = 3}.engine(rank() == 0 ? build() : build_deferred(build), {},
                            {.optimizer = refusing});
  });
  EXPECT_EQ(World::from_environment().all_reduce(1), world_size());
}

}  // namespace
}  // namespace tessera::testing
