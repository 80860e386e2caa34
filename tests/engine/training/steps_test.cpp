#include "tests/engine/every_mode.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

/// An engine under which a weight moves by exactly minus its gradient.
struct Probed {
  explicit Probed(const Mode& mode, std::vector<std::string> settings = {},
                  const std::vector<int64_t>& sizes = {64})
      : model(std::make_shared<Probe>(sizes)), engine(mode.engine(model, with_sgd(settings))) {}

  static std::vector<std::string> with_sgd(std::vector<std::string>& settings) {
    settings.insert(settings.begin(), "optimizer={type: 'SGD', params: {lr: 1}}");
    return settings;
  }

  void backward(const std::vector<at::Tensor>& gradients, const BackwardOptions& options = {}) {
    engine.backward(engine.forward([&] { return model->loss(gradients); }), options);
  }
  void backward(double gradient, const BackwardOptions& options = {}) {
    backward({at::full({64}, gradient)}, options);
  }
  ::testing::AssertionResult moved_by(double distance, double tolerance = 1e-6) {
    return near(engine.get_parameter("p0"), at::full({64}, 1 - distance), tolerance);
  }

  std::shared_ptr<Probe> model;
  Engine engine;
};

double mean_rank() { return (world_size() - 1) / 2.0; }

// F01
TEST(Accumulation, CountsEveryBackwardBeforeAStep) {
  const auto body = [](const Mode& mode) {
    Probed run(mode);
    for (const double gradient : {1, 2, 4, 8}) run.backward(gradient + rank());
    EXPECT_EQ(run.engine.step(), StepResult::applied);
    EXPECT_TRUE(run.moved_by(15 + 4 * mean_rank(), 1e-5));
  };
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for_every_mode(body, 1, dtype);
  }
}

// F02
TEST(Accumulation, AveragesAShortLastWindowOverItsOwnLength) {
  for (const bool after_its_step : {false, true}) {
    for_every_mode(
        [&](const Mode& mode) {
          Probed run(mode);
          for (int batch = 1; batch <= 6; ++batch) {
            run.backward(batch);
            if (batch == 6 && !after_its_step) run.engine.close_accumulation_window();
            const bool boundary = batch == 4 || (batch == 6 && !after_its_step);
            EXPECT_EQ(run.engine.is_gradient_accumulation_boundary(), boundary);
            EXPECT_EQ(run.engine.step(), boundary ? StepResult::applied : StepResult::accumulating);
          }
          run.engine.close_accumulation_window();
          EXPECT_EQ(run.engine.step() == StepResult::applied, after_its_step);
          EXPECT_TRUE(run.moved_by(2.5 + 5.5));
          for (int batch = 0; batch < 4; ++batch) {
            run.backward(1);
            run.engine.step();
          }
          EXPECT_TRUE(run.moved_by(9));
          EXPECT_EQ(run.engine.global_steps(), 3);
          EXPECT_EQ(run.engine.micro_steps(), 10);
          EXPECT_EQ(run.engine.global_samples(), 10 * 4 * world_size());
        },
        4);
  }
}

// F03
TEST(Accumulation, WeighsMicroBatchesByTheirTokens) {
  SKIP_UNLESS(world_size() == 2);
  const std::array<int64_t, 5> starts = {0, 1, 8, 8, 20};
  const at::Tensor tokens = Batch{}.normal({20, 7});
  for_every_mode(
      [&](const Mode& mode) {
        const auto model = seeded<Mlp>(0);
        Engine engine = mode.engine(model, {"optimizer={type: 'SGD', params: {lr: 1}}"});
        for (const int slot : {2 * rank(), 2 * rank() + 1}) {
          const at::Tensor own = tokens.slice(0, starts[slot], starts[slot + 1]);
          const at::Tensor loss = engine.forward(
              [&](const at::Tensor& x) { return model->forward(x).square().sum() / x.size(0); },
              own);
          engine.backward(loss, {.weight = own.size(0)});
          engine.step();
        }
        const auto plain = seeded<Mlp>(0);
        (plain->forward(tokens).square().sum() / 20).backward();
        torch::optim::SGD(plain->parameters(), 1).step();
        EXPECT_TRUE(same_weights(engine.state_dict(), *plain, 1e-6));
      },
      2);
}

// F03
TEST(Accumulation, TakesTokenCountsBeyondTheRangeOfFp16) {
  const auto body = [](const Mode& mode) {
    Probed run(mode);
    for (const auto& [gradient, tokens] : {std::pair(8, 1e6), std::pair(4, 3e6)}) {
      run.backward(gradient, {.weight = tokens});
      run.engine.step();
    }
    EXPECT_TRUE(run.moved_by(5, 2e-3));  // Offloaded gradients leave the device in fp16.
  };
  for_every_mode(body, 2, at::kHalf);
}

// F04
TEST(Accumulation, SumsBf16GradientsInFp32ByDefault) {
  const auto body = [](const Mode& mode) {
    Probed run(mode);
    for (int batch = 0; batch < 256; ++batch) {
      run.backward(batch == 0 ? 1 : 0.001);
      if (batch < 255) run.engine.step();
    }
    EXPECT_TRUE(near(run.engine.get_gradient("p0") * 256, at::full({64}, 1.255), 1e-3));
  };
  for_each({.accumulations = {256}, .dtypes = {at::kBFloat16}}, body);
  // Here the gradients leave the device in 16 bits.
  for_each({{3}, {Offload::cpu}, {Place::late}, {256}, {at::kBFloat16}}, body);
}

// F45
TEST(Accumulation, LetsOneRankDropItsMicroBatch) {
  SKIP_UNLESS(world_size() > 1);
  for_every_mode([](const Mode& mode) {
    Probed run(mode);
    rank() == 1 ? run.backward(NAN, {.weight = 0}) : run.backward(3);
    EXPECT_EQ(run.engine.step(), StepResult::applied);
    const at::Tensor loss = run.engine.forward([&] { return run.model->loss({at::ones({64})}); });
    rank() == 1 ? run.engine.backward({}, {.weight = 0}) : run.engine.backward(loss);
    EXPECT_EQ(run.engine.step(), StepResult::applied);
    EXPECT_TRUE(run.moved_by(4));
    run.backward(NAN, {.weight = 0});
    EXPECT_EQ(run.engine.step(), StepResult::skipped);
    EXPECT_TRUE(run.moved_by(4));
  });
}

TEST(Accumulation, FollowsAForcedBoundaryAndANewBatchSize) {
  for_each({.accumulations = {2}}, [](const Mode& mode) {
    Probed run(mode);
    for (const double gradient : {1, 2, 6}) {
      run.engine.set_gradient_accumulation_boundary(gradient == 6);
      run.backward(gradient);
      run.engine.step();
    }
    EXPECT_TRUE(run.moved_by(3));
    run.engine.set_gradient_accumulation_boundary(std::nullopt);
    run.backward(100);
    run.engine.step();
    EXPECT_THAT(refusal([&] { run.engine.set_train_batch_size(4 * world_size()); }),
                HasSubstr("inside an accumulation window"));
    run.engine.zero_grad();
    run.engine.set_train_batch_size(4 * world_size());
    EXPECT_EQ(run.engine.config().get<int>("gradient_accumulation_steps"), 1);
    run.backward(1);
    EXPECT_EQ(run.engine.step(), StepResult::applied);
    EXPECT_TRUE(run.moved_by(4));
  });
}

TEST(Accumulation, CanBeLeftToTheLoopOrSummedOverRanks) {
  for_each({.stages = {2}, .accumulations = {2}}, [](const Mode& mode) {
    Probed run(mode, {"managed_gradient_accumulation=false", "gradient_allreduce_op=sum"});
    run.backward(1);
    run.backward(3);
    EXPECT_EQ(run.engine.step(), StepResult::applied);
    EXPECT_TRUE(run.moved_by(2 * world_size()));
  });
}

// F05
TEST(Overflow, OnOneRankSkipsTheUpdateOnAll) {
  const auto body = [](const Mode& mode) {
    Probed run(mode, {"optimizer={type: 'AdamW'}", "gradient_clipping=1", "fp16.hysteresis=1",
                      "scheduler={type: 'StepLR', params: {step_size: 1, gamma: 0.5}}"});
    run.backward(1);
    run.engine.step();
    const StateDict weights = run.engine.state_dict();
    const StateDict moments = run.engine.get_optimizer_state("p0");
    const at::Tensor gradient = at::ones({64});
    if (rank() == world_size() - 1) gradient[0] = 1000;  // Times the scale of 256, past fp16.
    run.backward({gradient});
    EXPECT_EQ(run.engine.step(), StepResult::skipped);
    EXPECT_EQ(run.engine.loss_scale(), 128);
    EXPECT_EQ(run.engine.skipped_steps(), 1);
    EXPECT_FALSE(run.engine.was_step_applied());
    EXPECT_THAT(run.engine.get_lr(), ElementsAre(5e-4));
    EXPECT_TRUE(identical(run.engine.state_dict(), weights));
    EXPECT_TRUE(identical(run.engine.get_optimizer_state("p0"), moments));
  };
  for_every_mode(body, 1, at::kHalf);
}

// F05
TEST(Overflow, EarlyInAWindowSkipsThatUpdateAndLeavesNothingForTheNext) {
  const auto body = [](const Mode& mode) {
    Probed run(mode);
    for (const int first : {rank() == world_size() - 1 ? 1000 : 1, 1}) {
      run.backward(first);
      run.engine.step();
      run.backward(3);
      run.engine.step();
    }
    EXPECT_EQ(run.engine.skipped_steps(), 1);
    EXPECT_TRUE(run.moved_by(2, 1e-3));  // An offloaded mean over three ranks is rounded to fp16.
  };
  for_every_mode(body, 2, at::kHalf);
}

TEST(Overflow, MovesTheLossScaleAsDeepSpeedDoes) {
  Probed run({.dtype = at::kHalf}, {"fp16.loss_scale_window=2", "fp16.min_loss_scale=256"});
  std::vector<double> scales;
  for (const double gradient : {0., 0., 0., 0., 0., 1e9, 1e9, 1e9}) {
    run.backward(gradient);
    run.engine.step();
    scales.push_back(run.engine.loss_scale());
  }
  EXPECT_THAT(scales, ElementsAre(256, 256, 512, 512, 1024, 1024, 512, 256));
  run.backward(1e9);
  EXPECT_THAT(refusal<DivergenceError>([&] { run.engine.step(); }), HasSubstr("least loss scale"));
}

TEST(Overflow, UnderFp16AutocastMovesTheScaleAsGradScalerDoes) {
  Probed run({}, {"torch_autocast={enabled: true, dtype: 'fp16'}"});
  run.backward(INFINITY);
  EXPECT_EQ(run.engine.step(), StepResult::skipped);
  EXPECT_EQ(run.engine.loss_scale(), 32768);
  run.backward(2);
  run.engine.step();
  EXPECT_TRUE(run.moved_by(2));
}

// F06
TEST(Overflow, IsSkippedCountedAndReportedInEveryDtypeAndEndsInAnError) {
  const auto body = [](const Mode& mode) {
    Log log;
    const auto model = std::make_shared<Probe>(std::vector<int64_t>{64});
    Engine engine = mode.engine(model, {"tessera.max_skipped_steps=3"}, {.log = log.sink()});
    const auto step = [&](bool poisoned) {
      const at::Tensor gradient = at::ones({64});
      if (poisoned && rank() == 0) gradient[63] = NAN;
      engine.backward(engine.forward([&] { return model->loss({gradient}); }));
      return engine.step();
    };
    for (int i = 1; i <= 4; ++i) EXPECT_EQ(step(i == 3) == StepResult::skipped, i == 3);
    EXPECT_EQ(engine.skipped_steps(), 1);
    EXPECT_THAT(log.text, HasSubstr("step 3: the gradient of \"p0\" is not finite"));
    step(true);
    step(true);
    EXPECT_THAT(refusal<DivergenceError>([&] { step(true); }), HasSubstr("3 updates in a row"));
    EXPECT_TRUE(engine.get_parameter("p0").isfinite().all().item<bool>());
    EXPECT_TRUE(engine.get_optimizer_state("p0")["exp_avg_sq"].isfinite().all().item<bool>());
  };
  for_each({.dtypes = {at::kFloat, at::kHalf}}, body);
  for_every_mode(body, 1, at::kBFloat16);
}

// F07
TEST(Clipping, UsesOneNormOverAllShards) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const auto body = [](const Mode& mode) {
      Probed run(mode, {"gradient_clipping=1"});
      const at::Tensor gradient = at::zeros({64});
      gradient[0] = 3;
      gradient[63] = 4;
      run.backward({gradient});
      run.engine.step();
      EXPECT_NEAR(run.engine.get_global_grad_norm(), 5, 1e-6);
      EXPECT_TRUE(near(run.engine.get_parameter("p0"), 1 - gradient / 5, 1e-6));
    };
    for_every_mode(body, 1, dtype);
  }
}

// F07. At stage 3, "p1" is small enough to stay whole on every rank.
TEST(Clipping, CountsAReplicatedGradientOnce) {
  for_every_mode([](const Mode& mode) {
    Probed run(mode, {"gradient_clipping=1"}, {64, 1});
    run.backward({at::full({64}, 0.5), at::full({1}, 3.0)});
    run.engine.step();
    EXPECT_NEAR(run.engine.get_global_grad_norm(), 5, 1e-6);
    EXPECT_TRUE(near(run.engine.get_parameter("p1"), at::full({1}, 0.4), 1e-6));
  });
}

// F08
TEST(UnusedParameters, AreLeftAloneWithTheirState) {
  for_every_mode([](const Mode& mode) {
    Probed run(mode, {"optimizer={type: 'AdamW', params: {weight_decay: 0.5}}"}, {64, 9});
    Probe plain({64, 9});
    torch::optim::AdamW adamw(plain.parameters(), torch::optim::AdamWOptions().weight_decay(0.5));
    for (int step = 1; step <= 3; ++step) {
      const std::vector<at::Tensor> gradients{at::ones({64}),
                                              step == 2 ? at::Tensor() : at::full({9}, 1.0 * step)};
      run.backward(gradients);
      EXPECT_EQ(run.engine.get_gradient("p1").defined(), step != 2);
      run.engine.step();
      adamw.zero_grad();
      plain.loss(gradients).backward();
      adamw.step();
      EXPECT_TRUE(same_weights(run.engine.state_dict(), plain, 1e-6));
    }
    const StateDict state = run.engine.get_optimizer_state("p1");
    EXPECT_EQ(state["step"].item<int64_t>(), 2);
    EXPECT_TRUE(near(state["exp_avg"], at::full({9}, 0.39), 1e-6));
  });
}

TEST(UnusedParameters, AreReportedWhenTheyAreAllThatThereIs) {
  Log log;
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 2}.engine(model, {}, {.log = log.sink()});
  train(engine, *model, 1);
  EXPECT_THAT(log.text, Not(HasSubstr("no gradient")));
  train(engine, *seeded<Mlp>(0), 1);
  EXPECT_THAT(log.text, HasSubstr("step 2: no gradient has reached a parameter that trains"));
}

// F49
TEST(ConfigGroups, InheritARateOfZero) {
  for_every_mode([](const Mode& mode) {
    Probed run(mode, {"optimizer={type: 'AdamW', params: {lr: 0}}",
                      "tessera.param_groups=[{match: ['p0'], weight_decay: 0.3}]"});
    run.backward(1);
    run.engine.step();
    EXPECT_TRUE(run.moved_by(0, 0));
  });
}

// F49
TEST(GroupsFromCode, InheritARateOfZeroFromTheConfigAFactoryOrAnObject) {
  for (const std::string source : {"config", "factory", "object"}) {
    const auto model = seeded<Mlp>(0);
    const auto make = [](const Groups& groups) {
      return std::make_shared<torch::optim::AdamW>(groups, torch::optim::AdamWOptions(0));
    };
    EngineOptions options{.parameter_groups = {{.match = {"1"}, .weight_decay = 0.3}}};
    if (source == "factory") options.optimizer = make;
    if (source == "object") options.optimizer = make({{model->parameters()}});
    Engine engine = Mode{.stage = 2}.engine(model, {"optimizer.params.lr=0"}, options);
    train(engine, *model, 1);
    EXPECT_TRUE(same_weights(engine.state_dict(), *seeded<Mlp>(0), 0)) << source;
  }
}

// F48
TEST(ConfigSchedule, WarmsUpToTheOptimizersRateAndAppliesWhatItReports) {
  Probed run(
      {}, {"optimizer.params.lr=0.25",
           "scheduler={type: 'WarmupLR', params: {warmup_num_steps: 4, warmup_type: 'linear'}}"});
  double distance = 0;
  for (int step = 0; step < 8; ++step) {
    distance += run.engine.get_lr()[0];
    run.backward(1);
    run.engine.step();
  }
  EXPECT_THAT(run.engine.get_lr(), ElementsAre(0.25));
  EXPECT_LT(distance, 8 * 0.25 - 0.3);
  EXPECT_TRUE(run.moved_by(distance));
}

}  // namespace
}  // namespace tessera::testing
