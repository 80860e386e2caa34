#include <numbers>

#include "tests/engine/every_mode.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

using torch::optim::LBFGS;

/// Learns u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0, which sin(pi x) solves.
struct Poisson : Mlp {
  static constexpr int64_t kPoints = 36;

  Poisson() : Mlp({1, 12, 12, 1}) { to(at::kDouble); }

  at::Tensor u(const at::Tensor& x) {
    return (1 - x.square()) * layers[2](layers[1](layers[0](x).tanh()).tanh());
  }

  /// The slots divide the points among them.
  at::Tensor loss(const Batch& batch) override {
    const at::Tensor x =
        points().chunk(slots)[batch.slot].to(batch.device).detach().requires_grad_();
    const auto derivative = [&](const at::Tensor& y) {
      return torch::autograd::grad({y.sum()}, {x}, {}, true, /*create_graph=*/true)[0];
    };
    constexpr double kPi = std::numbers::pi;
    return mean_square(derivative(derivative(u(x))) + kPi * kPi * (kPi * x).sin());
  }

  double error() {
    const at::Tensor exact = (std::numbers::pi * points()).sin();
    return ((u(points()) - exact).norm() / exact.norm()).item<double>();
  }

  static at::Tensor points() { return at::linspace(-1, 1, kPoints, at::kDouble).unsqueeze(1); }

  int slots = 1;
};

std::shared_ptr<Poisson> poisson(int slots) {
  auto model = seeded<Poisson>(0);
  model->slots = slots;
  return model;
}

OptimizerPtr lbfgs_over(const Net& model) {
  return std::make_shared<LBFGS>(
      model.parameters(),
      torch::optim::LBFGSOptions().max_iter(4).history_size(30).line_search_fn("strong_wolfe"));
}

double step_plainly(torch::optim::Optimizer& optimizer, Poisson& model) {
  const auto closure = [&] {
    optimizer.zero_grad();
    at::Tensor mean = at::zeros({}, at::kDouble);
    for (int slot = 0; slot < model.slots; ++slot) {
      const at::Tensor term = model.loss({.slot = slot}) / model.slots;
      term.backward();
      mean += term.detach();
    }
    return mean;
  };
  return optimizer.step(closure).item<double>();
}

double step_with_closure(Engine& engine, Net& model) {
  return engine.step([&] {
    for (int64_t i = 0; i < engine.gradient_accumulation_steps(); ++i) {
      const auto slot = static_cast<int>((rank() * engine.gradient_accumulation_steps()) + i);
      const Batch batch{.slot = slot, .device = engine.device(), .dtype = engine.dtype()};
      engine.backward(engine.forward([&] { return model.loss(batch); }));
      engine.step();
    }
  });
}

TEST(AClosure, RunsLbfgsOnTheLossOfAllRanks) {
  const auto plain = poisson(1);
  const OptimizerPtr optimizer = lbfgs_over(*plain);
  const std::array losses = {step_plainly(*optimizer, *plain), step_plainly(*optimizer, *plain)};
  const auto body = [&](const Mode& mode) {
    const auto model = poisson(world_size() * mode.accumulation);
    Engine engine = mode.engine(model, {"gradient_clipping=1"}, {.optimizer = lbfgs_over(*model)});
    for (const double expected : losses)
      EXPECT_NEAR(step_with_closure(engine, *model), expected, 1e-9);
    EXPECT_TRUE(same_weights(engine.state_dict(), *plain, 1e-9));
    EXPECT_EQ(engine.global_steps(), 2);
  };
  for_every_mode(body, /*accumulation=*/2);
}

TEST(APhysicsInformedNetwork, FollowsOneProcessThroughAdamAndThenLbfgs) {
  SKIP_UNLESS(world_size() == 2);
  const auto plain = poisson(world_size());
  const auto model = poisson(world_size());
  const auto train_both = [&](const auto& make, int steps) {
    const OptimizerPtr optimizer = make(*plain);
    Engine engine = Mode{.stage = 3}.engine(model, {}, {.optimizer = make(*model)});
    double widest = 0;
    for (int step = 0; step < steps; ++step) {
      const double gap =
          std::abs(step_with_closure(engine, *model) - step_plainly(*optimizer, *plain));
      if (!(gap <= widest)) widest = gap;
    }
    EXPECT_LE(widest, 1e-9);
    engine.destroy();
    EXPECT_NEAR(model->error() / plain->error(), 1, 1e-6);
    if (rank() == 0) std::printf("losses within %.1e, error %.3e\n", widest, model->error());
  };
  train_both([](Net& net) { return std::make_shared<torch::optim::Adam>(net.parameters(), 1e-2); },
             100);
  // Over 200 iterations LBFGS grows a last bit into a factor of two, so both start from the same.
  for (const auto& item : plain->named_parameters()) {
    item->data().copy_(model->named_parameters()[item.key()]);
  }
  train_both(lbfgs_over, 50);
  EXPECT_LT(model->error(), 2e-4);
}

/// Steps with the gradient from a little way uphill.
struct SharpnessAware : torch::optim::SGD {
  using SGD::SGD;

  at::Tensor step(LossClosure closure) override {
    at::Tensor loss = closure();
    std::vector<at::Tensor> memory;
    for (const at::Tensor& each : parameters()) memory.push_back(each.data());
    std::vector<at::Tensor> moves;
    for (const at::Tensor& each : parameters())
      each.data().add_(moves.emplace_back(each.grad() * 1e-3));
    closure();
    for (size_t i = 0; i < moves.size(); ++i) memory[i].sub_(moves[i]);
    SGD::step();
    return loss;
  }

  std::vector<at::Tensor>& parameters() { return param_groups()[0].params(); }
};

TEST(AClosure, RunsAsOftenAsAnOptimizerOfOnesOwnAsks) {
  const auto plain = poisson(1);
  SharpnessAware optimizer(plain->parameters(), 1e-3);
  step_plainly(optimizer, *plain);
  const auto model = poisson(world_size());
  Engine engine = Mode{.stage = 3}.engine(
      model, {}, {.optimizer = std::make_shared<SharpnessAware>(model->parameters(), 1e-3)});
  int runs = 0;
  engine.step([&] { ++runs, run_batch(engine, *model); });
  EXPECT_EQ(runs, 2);
  EXPECT_TRUE(same_weights(engine.state_dict(), *plain, 1e-12));
}

TEST(AClosure, ThatOverflowsInALaterRunSkipsTheUpdateAndLowersTheScale) {
  const auto model = seeded<Mlp>(0);
  const OptimizerFactory make = [](const Groups& groups) {
    return std::make_shared<SharpnessAware>(groups, 0.1);
  };
  Engine engine = Mode{.stage = 2, .dtype = at::kHalf}.engine(model, {"fp16.hysteresis=1"},
                                                              {.optimizer = make});
  const StateDict before = engine.state_dict();
  int runs = 0;
  engine.step([&] {
    const at::Tensor loss = engine.forward([&] { return model->loss(next_batch(engine)); });
    engine.backward(++runs == 2 && rank() == 0 ? loss * 1e9 : loss);
  });
  EXPECT_FALSE(engine.was_step_applied());
  EXPECT_EQ(engine.loss_scale(), 128);
  EXPECT_TRUE(identical(engine.state_dict(), before));
}

TEST(AClosure, MayNotSaveOrReplaceTheOptimizersState) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = poisson(world_size());
  Engine engine = Mode().engine(model, {}, {.optimizer = lbfgs_over(*model)});
  const std::vector<std::function<void()>> calls = {
      [&] { engine.save_checkpoint(folder.path()); },
      [&] { engine.load_checkpoint(folder.path()); }, [&] { engine.reset_optimizer_state({"*"}); },
      [&] { engine.destroy(); }, [&] { engine.step([] {}); }};
  engine.step([&] {
    for (const auto& call : calls) EXPECT_THAT(refusal(call), HasSubstr("inside the closure"));
    run_batch(engine, *model);
  });
  EXPECT_TRUE(engine.was_step_applied());
}

TEST(Lbfgs, LeavesAloneWhatIsFrozenInMidRun) {
  const auto model = poisson(world_size());
  Engine engine = Mode{.stage = 3}.engine(model, {}, {.optimizer = lbfgs_over(*model)});
  step_with_closure(engine, *model);
  engine.freeze({"0"});
  const StateDict before = engine.state_dict();
  step_with_closure(engine, *model);
  EXPECT_TRUE(near(engine.get_parameter("0.weight"), before["0.weight"], 0));
  EXPECT_FALSE(near(engine.get_parameter("1.weight"), before["1.weight"], 0));
}

TEST(Lbfgs, GoesOnInTheOtherPrecision) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  double last = INFINITY;
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kFloat}) {
    const auto model = seeded<Mlp>(0);
    model->to(dtype);
    Engine engine = Mode().engine(model, {}, {.optimizer = lbfgs_over(*model)});
    engine.load_checkpoint(folder.path());
    const double loss = step_with_closure(engine, *model);
    EXPECT_LT(loss, last);
    last = loss;
    engine.save_checkpoint(folder.path());
  }
}

TEST(Lbfgs, ResumesWithItsHistory) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = poisson(world_size());
  Engine engine = Mode{.stage = 3}.engine(model, {}, {.optimizer = lbfgs_over(*model)});
  step_with_closure(engine, *model);
  engine.save_checkpoint(folder.path());
  const auto other = poisson(world_size());
  Engine resumed = Mode{.stage = 3}.engine(other, {}, {.optimizer = lbfgs_over(*other)});
  resumed.load_checkpoint(folder.path());
  EXPECT_EQ(step_with_closure(resumed, *other), step_with_closure(engine, *model));
  EXPECT_TRUE(identical(resumed.state_dict(), engine.state_dict()));
}

TEST(Lbfgs, IsRefusedWhereItCouldNotStep) {
  const auto model = poisson(world_size());
  Engine engine = Mode().engine(model, {}, {.optimizer = lbfgs_over(*model)});
  run_batch(engine, *model);
  EXPECT_THAT(refusal<Error>([&] { engine.step(); }), HasSubstr("call engine.step(closure)"));
  EXPECT_THAT(refusal([&] { step_with_closure(engine, *model); }), HasSubstr("only inside it"));
  engine.zero_grad();
  EXPECT_THAT(refusal<Error>([&] { engine.step([] {}); }), HasSubstr("computed no gradient"));
  step_with_closure(engine, *model);
  EXPECT_TRUE(engine.was_step_applied());

  const auto other = poisson(world_size());
  EXPECT_THAT(refusal<Error>([&] {
                Engine grouped =
                    Mode().engine(other, {"tessera.param_groups=[{match: '0', lr: 1}]"},
                                  {.optimizer = lbfgs_over(*other)});
                step_with_closure(grouped, *other);
              }),
              HasSubstr("with one group"));
}

TEST(AClosure, ThatThrowsOnOneRankFailsOnAll) {
  for (const int thrower : {0, world_size() - 1}) {
    for (const int failing_run : {1, 3}) {
      const auto model = poisson(world_size());
      Engine engine = Mode{.stage = 3}.engine(model, {}, {.optimizer = lbfgs_over(*model)});
      int runs = 0;
      const auto closure = [&] {
        if (++runs == failing_run && rank() == thrower) throw std::runtime_error("no more data");
        run_batch(engine, *model);
      };
      EXPECT_THAT(refusal<std::exception>([&] { engine.step(closure); }),
                  HasSubstr("no more data"));
    }
  }
}

TEST(AClosure, LeavesNoWeightThatIsNotFinite) {
  const auto model = poisson(world_size());
  const auto optimizer = std::make_shared<LBFGS>(model->parameters(), 0.1);
  Engine engine = Mode{.stage = 2}.engine(model, {}, {.optimizer = optimizer});
  const StateDict before = engine.state_dict();
  for (const int first_bad_run : {1, 2}) {
    int runs = 0;
    engine.step([&] {
      const at::Tensor loss = engine.forward([&] { return model->loss(next_batch(engine)); });
      engine.backward(++runs >= first_bad_run && rank() == 0 ? loss * NAN : loss);
    });
    EXPECT_FALSE(engine.was_step_applied());
    EXPECT_TRUE(identical(engine.state_dict(), before));
  }
  const double first = step_with_closure(engine, *model);
  EXPECT_LT(step_with_closure(engine, *model), first);
}

}  // namespace
}  // namespace tessera::testing
