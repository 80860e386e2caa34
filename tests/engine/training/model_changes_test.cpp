// What a program does to its model after `initialize`.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <tessera/sync_batch_norm.h>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

TEST(AReplacedModule, IsRefusedUntilANewEngineHasIt) {
  for_each({}, [](const Mode& mode) {
    const auto replace_head = [](Mlp& net) {
      net.layers[2] = net.replace_module("2", seeded<Mlp>(5)->layers[2]);
    };
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    const TemporaryFolder folder = TemporaryFolder::shared();
    engine.save_checkpoint(folder.path());
    replace_head(*model);
    const std::vector<std::function<void()>> calls = {
        [&] { engine.state_dict(); }, [&] { engine.save_checkpoint(folder.path()); },
        [&] { engine.load_checkpoint(folder.path()); }, [&] { train(engine, *model, 1); }};
    for (const auto& call : calls) {
      EXPECT_THAT(refusal<Error>(call),
                  AllOf(HasSubstr("\"2.weight\" was replaced"), HasSubstr("Engine::destroy")));
    }
    engine.destroy();
    model->zero_grad();
    engine = mode.engine(model);
    const auto plain = seeded<Mlp>(0);
    replace_head(*plain);
    Reference reference(plain);
    expect_parity(engine, *model, reference, 2);
  });
}

TEST(AnAddedParameter, IsRefusedOnEveryRankAndAModuleWithoutOneIsNot) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 2}.engine(model);
  model->register_module("dropout", torch::nn::Dropout());
  train(engine, *model, 1);
  if (rank() == 0) model->layers[1]->register_parameter("gain", at::ones({1}));
  EXPECT_THAT(refusal<Error>([&] { train(engine, *model, 1); }), HasSubstr("\"1.gain\" was added"));
}

TEST(AGradient, CountsThoughItsParameterIsFrozenBeforeTheStep) {
  const auto set_trains = [](torch::nn::Module& net, bool trains) {
    for (const at::Tensor& each : net.children()[1]->parameters()) each.set_requires_grad(trains);
  };
  for_each({.accumulations = {1, 2}}, [&](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Mlp>(0), mode.accumulation);
    for (int batch = 1; batch <= mode.accumulation; ++batch) {
      run_batch(engine, *model);
      if (batch == mode.accumulation) set_trains(*model, false);
      engine.step();
    }
    reference.accumulate(reference.next_step++);
    set_trains(*reference.model, false);
    reference.optimizer->step();
    expect_parity(engine, *model, reference, 2);
  });
}

template <class Norm>
struct Tracked : Net {
  Tracked() {
    register_module("linear", linear);
    register_module("norm", norm);
  }
  at::Tensor loss(const Batch& batch) override { return loss_on(batch.normal({6, 3})); }
  at::Tensor loss_on(const at::Tensor& x) { return norm(linear(x)).tanh().square().mean(); }

  torch::nn::Linear linear{3, 5};
  Norm norm{torch::nn::BatchNormOptions(5)};
};

/// Whatever `bad_batch` does between two good micro-batches must leave no trace.
template <class Norm>
void expect_no_trace(
    const Mode& mode,
    const std::function<void(Engine&, const std::function<at::Tensor(double)>&)>& bad_batch) {
  std::vector<StateDict> ends;
  for (const bool disturbed : {false, true}) {
    const auto model = seeded<Tracked<Norm>>(0);
    Engine engine = mode.engine(model);
    const auto forward = [&](double factor) {
      const at::Tensor x = Batch{.slot = rank(), .device = mode.device()}.normal({6, 3});
      return engine.forward([&] { return model->loss_on(x * factor); });
    };
    engine.backward(forward(1));
    engine.step();
    if (disturbed) bad_batch(engine, forward);
    EXPECT_TRUE(engine.state_dict()["norm.running_var"].isfinite().all().item<bool>());
    engine.backward(forward(2));
    engine.close_accumulation_window();
    engine.step();
    ends.push_back(engine.state_dict());
  }
  EXPECT_TRUE(identical(ends[1], ends[0]));
}

TEST(RunningStatistics, KeepNoTraceOfABatchThatWasSkippedOrDropped) {
  using Forward = std::function<at::Tensor(double)>;
  const auto skip = [](Engine& engine, const Forward& forward) {
    engine.backward(forward(NAN));
    EXPECT_EQ(engine.step(), StepResult::skipped);
  };
  const auto drop = [](double factor) {
    return [factor](Engine& engine, const Forward& forward) {
      engine.backward(forward(factor), {.weight = 0});
      engine.step();
    };
  };
  const auto pass_over = [](Engine& /*engine*/, const Forward& forward) { forward(NAN); };
  for_each({.stages = {0, 3}, .places = {Place::cpu, Place::late}}, [&](const Mode& mode) {
    expect_no_trace<torch::nn::BatchNorm1d>(mode, skip);
    expect_no_trace<torch::nn::BatchNorm1d>(mode, drop(NAN));
    expect_no_trace<torch::nn::BatchNorm1d>(mode, drop(1e9));
    expect_no_trace<torch::nn::BatchNorm1d>(mode, pass_over);
  });
  expect_no_trace<SyncBatchNorm>({}, skip);
  expect_no_trace<torch::nn::BatchNorm1d>({.accumulation = 4}, drop(NAN));
}

TEST(RunningStatistics, ThatWereLoadedSurviveABadBatch) {
  const auto model = seeded<Tracked<torch::nn::BatchNorm1d>>(0);
  Engine engine = Mode().engine(model);
  train(engine, *model, 1);
  model->norm->running_mean.fill_(7);
  engine.backward({}, {.weight = 0});
  engine.step();
  engine.backward(engine.forward([&] { return model->loss_on(at::full({6, 3}, NAN)); }));
  engine.step();
  EXPECT_TRUE(near(model->norm->running_mean, at::full({5}, 7.0), 0));
}

TEST(RunningStatistics, OfANormThatWasAddedLaterAreTheMeanOverRanksToo) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode().engine(model);
  const auto norm = model->register_module(
      "norm", torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(3).affine(false)));
  model->route = [&](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
    return norm->forward(net.forward(x));
  };
  run_batch(engine, *model);
  const at::Tensor each = engine.world().all_gather(norm->running_mean);
  engine.step();
  EXPECT_TRUE(near(norm->running_mean, each.mean(0), 1e-7));
}

TEST(TheCallersAutocast, HoldsInsideForwardWhateverTheConfigSays) {
  for_each({}, [](const Mode& mode) {
    for (const char* setting :
         {"torch_autocast.enabled=false", "torch_autocast={enabled: true, dtype: 'fp16'}"}) {
      const auto model = seeded<Mlp>(0);
      Engine engine = mode.engine(model, {setting});
      const auto plain = seeded<Mlp>(0);
      const at::Tensor x = Batch{}.normal({4, 7});
      at::autocast::set_autocast_dtype(at::kCPU, at::kBFloat16);
      at::autocast::set_autocast_enabled(at::kCPU, true);
      const auto leave = c10::make_scope_exit([] {
        at::autocast::set_autocast_enabled(at::kCPU, false);
        at::autocast::clear_cache();
      });
      const at::Tensor y = engine.forward([&] { return model->forward(x); });
      EXPECT_EQ(y.scalar_type(), at::kBFloat16);
      EXPECT_TRUE(near(y, plain->forward(x), 0));
    }
  });
}

TEST(SlicesOfOneStorage, AreRefusedOnlyWhereOneThatTrainsOverlapsAnother) {
  struct Slice {
    int64_t begin, end;
    bool trains;
  };
  const auto start = [](const std::vector<Slice>& slices) {
    const auto model = std::make_shared<torch::nn::Module>();
    const at::Tensor memory = at::zeros({100});
    for (const auto& [begin, end, trains] : slices) {
      model->register_parameter(c10::str("s", begin), memory.slice(0, begin, end).detach(), trains);
    }
    Mode().engine(model);
  };
  EXPECT_NO_THROW(start({{50, 60, true}, {0, 50, false}, {10, 20, false}, {60, 100, true}}));
  EXPECT_THAT(refusal([&] {
                start({{40, 45, true}, {0, 50, false}, {10, 20, false}});
              }),
              HasSubstr("\"s0\" and \"s40\" are two tensors"));
  EXPECT_THAT(refusal([&] {
                start({{0, 50, true}, {49, 60, false}});
              }),
              HasSubstr("\"s0\" and \"s49\" are two tensors"));
}

}  // namespace
}  // namespace tessera::testing
