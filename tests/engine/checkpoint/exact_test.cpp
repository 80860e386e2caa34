#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

using Lr = torch::optim::ReduceLROnPlateauScheduler;

/// Has dropout, running statistics, a buffer that differs between ranks and a frozen layer.
struct Noisy : Oddities {
  Noisy() {
    register_module("norm", norm);
    seen = register_buffer("seen", at::zeros({}));
  }
  at::Tensor loss(const Batch& batch) override {
    seen += batch.rank + 1;
    const at::Tensor keep = at::rand({4, 7}).gt(0.3).to(batch.device, batch.dtype);
    const at::Tensor own = norm(in(batch.normal({4, 7}, 2) * keep)).to(at::kFloat).square().mean();
    // Every seventh step overflows.
    return Oddities::loss(batch) * (batch.step % 7 == 2 ? INFINITY : 1.0) + own / seen;
  }
  torch::nn::BatchNorm1d norm{97};
  at::Tensor seen;
};

/// How a run is set up, and what it does between micro-batches.
struct Story {
  std::vector<std::string> settings = {};
  std::function<EngineOptions(Net&)> options = [](Net& /*model*/) { return EngineOptions(); };
  std::function<void(Engine&)> after_load = [](Engine& /*engine*/) {};
  std::function<void(Engine&)> before_batch = [](Engine& /*engine*/) {};
  int64_t save_after = 5;  ///< Micro-batches.
  bool asynchronous = false;
};

/// Expects a run that is rebuilt from other seeds and resumed, and one that is rolled back, to go
/// on exactly as the one that saved.
void expect_exact_resume(const Mode& mode, const Story& story) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto run_until = [&](Engine& engine, Net& model, int64_t micro_steps) {
    std::vector<double> history;
    while (engine.micro_steps() < micro_steps) {
      story.before_batch(engine);
      history.insert(history.end(), {engine.get_lr().back(), engine.loss_scale()});
      run_batch(engine, model);
      if (engine.step() == StepResult::applied) history.push_back(engine.get_global_grad_norm());
    }
    history.push_back(static_cast<double>(engine.global_samples() + engine.skipped_steps()));
    return history;
  };
  const int64_t end = story.save_after + 6;
  const auto model = seeded<Noisy>(rank());
  Engine engine = mode.engine(model, story.settings, story.options(*model));
  run_until(engine, *model, story.save_after);
  engine.save_checkpoint(folder.path(), {.asynchronous = story.asynchronous});
  const std::vector<double> history = run_until(engine, *model, end);
  const StateDict weights = engine.state_dict();
  engine.wait_for_checkpoint();

  const auto other = seeded<Noisy>(100 + rank());
  Engine resumed = mode.engine(other, story.settings, story.options(*other));
  ASSERT_TRUE(resumed.load_checkpoint(folder.path()));
  story.after_load(resumed);
  for (const bool rolled_back : {false, true}) {
    if (rolled_back) resumed.load_checkpoint(folder.path());
    EXPECT_EQ(run_until(resumed, *other, end), history) << rolled_back;
    EXPECT_TRUE(identical(resumed.state_dict(), weights)) << rolled_back;
  }
}

// F15, F22, F32, F35 and F36
TEST(Resuming, IsBitIdenticalInEveryMode) {
  Story story{.settings = {"gradient_clipping=1", "fp16.loss_scale_window=3", "fp16.hysteresis=1",
                           "scheduler={type: 'WarmupCosineLR', params: {warmup_num_steps: 2, "
                           "total_num_steps: 12}}"}};
  const auto body = [&](const Mode& mode) {
    story.asynchronous = !story.asynchronous;
    expect_exact_resume(mode, story);
  };
  for_each({.offloads = {Offload::none, Offload::nvme},
            .dtypes = {at::kFloat, at::kHalf, at::kBFloat16}},
           body);
  for_each({.stages = {2, 3},
            .offloads = {Offload::none, Offload::cpu, Offload::nvme},
            .places = {Place::late}},
           body);
  for_each({{2, 3}, {Offload::cpu}, {Place::early}, {1}, {at::kHalf}}, body);
}

// F38
TEST(Resuming, InsideAnAccumulationWindowKeepsItsGradients) {
  const auto body = [](const Mode& mode) { expect_exact_resume(mode, {.save_after = 6}); };
  for_each_stage_and_offload(body, 4);
  for_each({{1, 3}, {Offload::nvme}, {Place::cpu}, {4}, {at::kHalf}}, body);
}

TEST(Resuming, FindsEverySchedulerWhereItWas) {
  const auto step_lr = [](torch::optim::Optimizer& its) {
    return std::make_shared<torch::optim::StepLR>(its, 2, 0.5);
  };
  const auto attach = [&](Engine& engine) { engine.set_scheduler(step_lr(*engine.optimizer())); };
  const auto with = [](const SchedulerSource& scheduler) {
    return [scheduler](Net& /*model*/) { return EngineOptions{.scheduler = scheduler}; };
  };
  const auto halving = [](int64_t update) { return std::pow(0.5, update); };
  const std::map<std::string, Story> stories = {
      {"chained in the config",
       {.settings = {"scheduler={type: 'StepLR', params: {step_size: 2, gamma: 0.3}}"}}},
      {"a lambda", {.options = with(halving)}},
      {"an object",
       {.options =
            [&](Net& model) {
              const OptimizerPtr sgd = std::make_shared<torch::optim::SGD>(
                  model.distinct_parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
              return EngineOptions{.optimizer = sgd, .scheduler = step_lr(*sgd)};
            }}},
      {"attached later",
       {.after_load = attach,
        .before_batch =
            [&](Engine& engine) {
              if (engine.micro_steps() == 1) attach(engine);
            }}},
      {"a lambda attached later",
       {.after_load = [&](Engine& engine) { engine.set_scheduler(halving); },
        .before_batch =
            [&](Engine& engine) {
              if (engine.micro_steps() == 1) engine.set_scheduler(halving);
            }}},
      {"a plateau",
       {.options = with([](torch::optim::Optimizer& its) {
          return std::make_shared<Lr>(its, Lr::min, 0.5F, 2);
        }),
        .before_batch =
            [](Engine& engine) {
              engine.step_scheduler(static_cast<double>(engine.micro_steps()));
            }}},
      {"by hand", {.before_batch = [](Engine& engine) {
         if (engine.micro_steps() == 1)
           engine.optimizer()->param_groups()[0].options().set_lr(0.02);
       }}}};
  for (const auto& [name, story] : stories) {
    SCOPED_TRACE(name);
    expect_exact_resume({.stage = 2}, story);
  }
}

TEST(Resuming, KeepsWhatTheRunFrozeThawedAndRegrouped) {
  const Story story{
      .settings = {"tessera.freeze=[{match: ['wide'], until: 6}]",
                   "scheduler={type: 'ExponentialLR', params: {gamma: 0.9}}"},
      .before_batch = [](Engine& engine) {
        if (engine.micro_steps() != 3) return;
        engine.unfreeze({"frozen"});
        engine.freeze({"in.bias"});
        engine.add_parameter_group({.match = {"frozen"}, .weight_decay = 0.5, .lr_mult = 3});
        static_cast<torch::optim::AdamWOptions&>(engine.optimizer()->param_groups()[1].options())
            .eps(0.1);
      }};
  for_each({.stages = {1, 3}, .dtypes = {at::kBFloat16}},
           [&](const Mode& mode) { expect_exact_resume(mode, story); });
}

/// Also saves its slow weights, which are no part of `state()`, in a layout of its own.
struct SavingRanger : Saving<Ranger> {
  using Saving::Saving;
  void save(torch::serialize::OutputArchive& archive) const override {
    Saving::save(archive);
    c10::List<at::Tensor> slow;
    for (const at::Tensor& p : param_groups_[0].params())
      slow.push_back(slow_.at(p.unsafeGetTensorImpl()));
    archive.write("slow", c10::ivalue::Tuple::create(slow, 0.5, "lookahead"));
  }
  void load(torch::serialize::InputArchive& archive) override {
    Saving::load(archive);
    c10::IValue saved;
    archive.read("slow", saved);
    const std::vector<at::Tensor> slow = saved.toTupleRef().elements()[0].toTensorVector();
    for (size_t i = 0; i < slow.size(); ++i)
      slow_[param_groups_[0].params()[i].unsafeGetTensorImpl()] = slow[i];
  }
};

TEST(Resuming, RestoresOpaqueOptimizersAndSeveralAtOnce) {
  const Story story{
      .settings = {"tessera.optimizers={matrix: {match: ['wide'], optimizer: {type: 'Muon'}}, "
                   "gain: {match: ['scalar'], optimizer: {type: 'RMSprop', params: {momentum: 0.5, "
                   "centered: true}}}}"},
      .options = [](Net& /*model*/) {
        return EngineOptions{.optimizer = [](const Groups& groups) {
          return std::make_shared<SavingRanger>(groups, 0.01);
        }};
      }};
  for_each_stage_and_offload([&](const Mode& mode) { expect_exact_resume(mode, story); });
}

TEST(Saving, RefusesAnOptimizerThatHoldsStateAndSavesNone) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 1}.engine(
      model, {}, {.optimizer = std::make_shared<Ranger>(one_group(*model), 0.01)});
  train(engine, *model, 1);
  EXPECT_THAT(
      refusal<Error>([&] { engine.save_checkpoint(folder.path()); }),
      HasSubstr("holds state and saves none; override save and load in tessera::testing::Ranger"));
}

// F37
TEST(Resuming, CarriesRegisteredStateAnEmaAndTheClientsOwn) {
  struct Sampler {
    int64_t next() {
      if (order.numel() == 0) order = at::randperm(10);
      const auto sample = order[0].item<int64_t>();
      order = order.slice(0, 1);
      return sample;
    }
    Stateful hooks() {
      return {[this] {
                return StateDict({{"order", order}});
              },
              [this](const StateDict& saved) { order = saved["order"]; }};
    }
    at::Tensor order = at::empty({0}, at::kLong);
  };
  for_each({.stages = {0, 3}, .accumulations = {4}}, [](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    std::array<std::vector<int64_t>, 2> samples;
    std::array<StateDict, 2> averages;
    for (const int resumed : {0, 1}) {
      const auto model = seeded<Mlp>(10 * resumed + rank());
      Engine engine = mode.engine(model);
      Ema ema(engine, 0.5);
      Sampler sampler;
      engine.register_state("sampler", sampler.hooks());
      if (resumed == 1) {
        EXPECT_EQ(engine.load_checkpoint(folder.path())->client_state.get<std::string>("note"),
                  "a \"quote\"\n");
      }
      while (engine.micro_steps() < 28) {
        if (resumed == 0 && engine.micro_steps() == 14) {
          engine.save_checkpoint(folder.path(),
                                 {.client_state = Config().set("note", "a \"quote\"\n")});
          samples[0].clear();
        }
        samples.at(resumed).push_back(sampler.next());
        run_batch(engine, *model);
        if (engine.step() == StepResult::applied) ema.update();
      }
      averages.at(resumed) = ema.state_dict();
    }
    EXPECT_EQ(samples[1], samples[0]);
    EXPECT_TRUE(identical(averages[1], averages[0]));
    Log log;
    mode.engine(seeded<Mlp>(0), {}, {.log = log.sink()}).load_checkpoint(folder.path());
    EXPECT_THAT(log.text, AllOf(HasSubstr("call register_state before loading"),
                                HasSubstr("Ema 'ema' is not loaded")));
  });
}

/// Every kind of state, with gradients that are plain numbers.
struct FixtureRun {
  explicit FixtureRun(const Mode& mode)
      : engine(mode.engine(model,
                           {"tessera.optimizers.lamb={match: ['p1'], optimizer: {type: 'Lamb'}}",
                            "scheduler={type: 'ExponentialLR', params: {gamma: 0.5}}"})) {}
  void run_until(int64_t steps) {
    while (engine.global_steps() < steps) {
      const auto step = static_cast<double>(engine.global_steps());
      engine.backward(engine.forward([&] {
        return model->loss({at::arange(40.0) - 9 * step, at::arange(3.0) - step});
      }));
      engine.step();
      ema.update();
    }
  }
  std::shared_ptr<Probe> model = std::make_shared<Probe>(std::vector<int64_t>{40, 3});
  Engine engine;
  Ema ema{engine, 0.5};
};

// Two ranks saved the fixture from FixtureRun({.stage = 2}) after run_until(3). It never changes.
TEST(TheVersion1Fixture, LoadsWholeAndTrainsOn) {
  FixtureRun unbroken({.stage = 2});
  unbroken.run_until(6);
  FixtureRun resumed({.stage = 3});
  ASSERT_TRUE(resumed.engine.load_checkpoint(TESSERA_FIXTURES "/version1"));
  EXPECT_EQ(resumed.engine.global_steps(), 3);
  resumed.run_until(6);
  for (const char* name : {"p0", "p1"}) {
    EXPECT_TRUE(
        near(resumed.engine.get_parameter(name), unbroken.engine.get_parameter(name), 1e-6));
    EXPECT_TRUE(near(resumed.ema.state_dict()[name], unbroken.ema.state_dict()[name], 1e-6));
  }
}

}  // namespace
}  // namespace tessera::testing
