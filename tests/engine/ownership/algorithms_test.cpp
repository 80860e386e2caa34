#include "tests/engine/every_mode.h"
#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

namespace lib = torch::optim;

struct Algorithm {
  std::string name;
  OptimizerFactory make;
  std::string section = {};  ///< The same from the config, if it can be.
};

template <class Class, class Options>
OptimizerFactory maker(const Options& options) {
  return [options](const Groups& groups) { return std::make_shared<Class>(groups, options); };
}

std::vector<Algorithm> stock_algorithms() {
  return {
      {"Adam",
       maker<lib::Adam>(lib::AdamOptions(1e-3).eps(1e-6).weight_decay(0.1).betas({0.8, 0.9})),
       "{type: 'Adam', params: {lr: 1e-3, eps: 1e-6, weight_decay: 0.1, betas: [0.8, 0.9], "
       "adam_w_mode: false}}"},
      {"AMSGrad", maker<lib::AdamW>(gentle_adamw().amsgrad(true).betas({0.9, 0.5}))},
      {"SGD", maker<lib::SGD>(lib::SGDOptions(0.05).momentum(0.9).dampening(0.3).weight_decay(0.1)),
       "{type: 'SGD', params: {lr: 0.05, momentum: 0.9, dampening: 0.3, weight_decay: 0.1}}"},
      {"Nesterov", maker<lib::SGD>(lib::SGDOptions(0.05).momentum(0.9).nesterov(true))},
      {"Adagrad",
       maker<lib::Adagrad>(lib::AdagradOptions(0.01).lr_decay(0.1).initial_accumulator_value(0.1)),
       "{type: 'Adagrad', params: {lr: 0.01, lr_decay: 0.1, initial_accumulator_value: 0.1}}"},
      {"RMSprop",
       maker<lib::RMSprop>(lib::RMSpropOptions(1e-3).eps(1e-3).momentum(0.5).centered(true)),
       "{type: 'RMSprop', params: {lr: 1e-3, eps: 1e-3, momentum: 0.5, centered: true}}"}};
}

// F33
TEST(StockOptimizers, RunFusedWithTheirOptionsAndTheStateThatTheyHold) {
  for (const Algorithm& algorithm : stock_algorithms()) {
    SCOPED_TRACE(algorithm.name);
    for_each_stage_and_offload([&](const Mode& mode) {
      const auto warmed_up = [&] {
        const auto net = seeded<Oddities>(0);
        Reference run(net, 1, algorithm.make(one_group(*net)));
        run.train(2);
        run.next_step = 0;
        return run;
      };
      Reference own = warmed_up();
      Log log;
      Engine engine = mode.engine(own.model, {}, {.optimizer = own.optimizer, .log = log.sink()});
      EXPECT_THAT(log.text, HasSubstr("your object, fused"));
      Reference reference = warmed_up();
      expect_parity(engine, *own.model, reference, 4);
      own.optimizer->param_groups()[0].options().set_lr(4e-3);
      reference.optimizer->param_groups()[0].options().set_lr(4e-3);
      expect_parity(engine, *own.model, reference, 2);
    });
  }
}

TEST(StockOptimizers, AreTheSameFromAFactoryAndFromTheConfig) {
  for (const Algorithm& algorithm : stock_algorithms()) {
    SCOPED_TRACE(algorithm.name);
    for_each({.stages = {0, 3}}, [&](const Mode& mode) {
      for (const bool configured : {false, true}) {
        if (configured && algorithm.section.empty()) continue;
        const auto model = seeded<Mlp>(0);
        Engine engine = configured ? mode.engine(model, {"optimizer=" + algorithm.section})
                                   : mode.engine(model, {}, {.optimizer = algorithm.make});
        const auto plain = seeded<Mlp>(0);
        Reference reference(plain, 1, algorithm.make(one_group(*plain)));
        expect_parity(engine, *model, reference, 10);
      }
    });
  }
}

// F13. The first weight is 5 x 7, and straddles the shards.
TEST(OpaqueOptimizers, SeeWholeTensors) {
  const std::vector<Algorithm> algorithms = {
      {"Ranger", maker<Ranger>(0.01)},
      {"a subclass", maker<TwiceSgd>(lib::SGDOptions(0.02).momentum(0.5))},
      {"LAMB", maker<PlainLamb>(0.01),
       "{type: 'Lamb', params: {lr: 0.01, eps: 1e-6, bias_correction: false}}"},
      {"Muon", maker<PlainMuon>(0.002),
       "{type: 'Muon', params: {muon_lr: 0.002, adam_lr: 2e-4, eps: 1e-6}}"}};
  for (const Algorithm& algorithm : algorithms) {
    SCOPED_TRACE(algorithm.name);
    const auto body = [&](const Mode& mode) {
      for (const std::string source : {"object", "factory", "config"}) {
        if (source == "config" && algorithm.section.empty()) continue;
        SCOPED_TRACE(source);
        const auto model = seeded<Mlp>(source == "object" ? 0 : rank());
        std::vector<std::string> settings{"gradient_clipping=0.5"};
        EngineOptions options;
        if (source == "object") options.optimizer = algorithm.make(one_group(*model));
        if (source == "factory") options.optimizer = algorithm.make;
        if (source == "config") settings.push_back("optimizer=" + algorithm.section);
        Engine engine = mode.engine(model, settings, options);
        const auto plain = seeded<Mlp>(0);
        Reference reference(plain, mode.accumulation, algorithm.make(one_group(*plain)));
        reference.clipping = 0.5;
        expect_parity(engine, *model, reference, 10);
      }
    };
    for_each_stage_and_offload(body, 2);
    for_each({.stages = {3}, .offloads = {Offload::none, Offload::nvme}, .places = {Place::early}},
             body);
  }
}

TEST(OpaqueOptimizers, StepFp32MastersAndShareTheirStateOutBetweenRanks) {
  for_each({.stages = {1, 3}, .dtypes = {at::kBFloat16}}, [](const Mode& mode) {
    const std::vector<int64_t> widths(7, 8);
    const auto model = seeded<Mlp>(0, widths);
    Engine engine = mode.engine(model, {"tessera.per_tensor_optimizer=true"},
                                {.optimizer = maker<Ranger>(0.01)});
    const auto plain = seeded<Mlp>(0, widths);
    Reference reference(plain);
    reference.compute_with(seeded<Mlp>(0, widths), at::kBFloat16, 1);
    reference.optimizer = std::make_shared<Ranger>(one_group(*plain), 0.01);
    expect_parity(engine, *model, reference, 4);
    const auto is_real = [](const auto& entry) {
      return static_cast<PlainOptimizer::State&>(*entry.second).step() == 4;
    };
    const auto& entries = engine.optimizer()->state();
    EXPECT_EQ(std::count_if(entries.begin(), entries.end(), is_real), 12 / world_size());
    const auto& expected = static_cast<PlainOptimizer::State&>(
        *reference.optimizer->state().at(plain->layers[5]->weight.unsafeGetTensorImpl()));
    const StateDict state = engine.get_optimizer_state("5.weight");
    EXPECT_TRUE(near(state["exp_avg"], expected.exp_avg()));
    EXPECT_EQ(state["step"].item<int64_t>(), 4);
  });
}

/// As Prodigy does, it takes one step size from sums over all its gradients. It keeps that size
/// outside `state()`, and writes its group's rate.
struct Estimating : lib::Optimizer {
  Estimating(const Groups& groups, double lr)
      : Optimizer(groups, std::make_unique<lib::SGDOptions>(lr)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const at::NoGradGuard no_grad;
    lib::OptimizerParamGroup& group = param_groups_[0];
    for (const at::Tensor& p : group.params()) {
      if (p.grad().defined()) squares += p.grad().square().sum().item<double>();
    }
    group.options().set_lr(defaults_->get_lr() / std::sqrt(squares));
    for (const at::Tensor& p : group.params()) {
      if (p.grad().defined()) p.sub_(p.grad(), group.options().get_lr());
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("squares", squares);
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("squares", value);
    squares = value.toDouble();
  }

  double squares = 0;
};

TEST(OpaqueOptimizers, RunWholeByDefaultAndSayWhatThatCosts) {
  for_each_stage_and_offload([](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto plain = seeded<Mlp>(0);
    Reference reference(plain, 1, std::make_shared<Estimating>(one_group(*plain), 0.1));
    for (const bool resumes : {false, true}) {
      const auto model = seeded<Mlp>(0);
      Log log;
      Engine engine =
          mode.engine(model, {}, {.optimizer = maker<Estimating>(0.1), .log = log.sink()});
      EXPECT_EQ(log.text.find("1280 bytes of weights and gradients") != std::string::npos,
                world_size() > 1);
      if (resumes) engine.load_checkpoint(folder.path());
      expect_parity(engine, *model, reference, 3);
      EXPECT_NEAR(engine.get_lr()[0], reference.optimizer->param_groups()[0].options().get_lr(),
                  1e-5);
      engine.save_checkpoint(folder.path());
    }
  });
}

/// It can be spread, as the ranks still agree on its rate.
struct AtOneRate : Estimating {
  using Estimating::Estimating;
  at::Tensor step(LossClosure closure) override {
    Estimating::step(closure);
    param_groups_[0].options().set_lr(1);
    return {};
  }
};

TEST(OpaqueOptimizers, ResumeWhetherOrNotTheSavedRunSpreadThem) {
  const auto start = [](bool per_tensor, const OptimizerFactory& make, Log& log) {
    return Mode{.stage = 1}.engine(
        seeded<Mlp>(0), {c10::str("tessera.per_tensor_optimizer=", per_tensor ? "true" : "false")},
        {.optimizer = make, .log = log.sink()});
  };
  const auto go_on = [](Engine& engine) {
    train(engine, dynamic_cast<Mlp&>(*engine.module()), 2);
    return engine.state_dict();
  };
  for (const bool joins : {true, false}) {
    for (const bool was_spread : {true, false}) {
      if (!joins && !was_spread) continue;
      // Spread, the ranks of the second keep sums that differ, and that nobody can join.
      const OptimizerFactory make = joins ? maker<Saving<PlainLamb>>(0.01) : maker<AtOneRate>(0.1);
      const TemporaryFolder folder = TemporaryFolder::shared();
      Log log;
      Engine first = start(was_spread, make, log);
      go_on(first);
      first.save_checkpoint(folder.path());
      Engine resumed = start(!was_spread, make, log);
      resumed.load_checkpoint(folder.path());
      EXPECT_EQ(log.text.find("stay spread") != std::string::npos, !joins && world_size() > 1);
      EXPECT_TRUE(identical(go_on(resumed), go_on(first)));
    }
  }
}

TEST(Muon, ChoosesItsMatricesByTheFirstNameInAnyCase) {
  const auto model = std::make_shared<torch::nn::Module>();
  model->register_module("Embedding", torch::nn::Embedding(4, 4));
  model->register_parameter("lm_head", model->register_parameter("wte", at::ones({4, 4})));
  Engine engine = Mode().engine(model, {"optimizer={type: 'Muon'}"});
  for (const ParameterInfo& row : engine.parameter_table()) {
    EXPECT_EQ(row.lr, row.name == "wte" ? 0.02 : 3e-4) << row.name;
  }
}

// F33. A sign is compared on gradients whose sums are exact.
TEST(Lion, IsTheSameFusedFromTheConfigAndOpaqueFromTheUser) {
  const auto gradient = [](int64_t step) {
    return Batch{.step = step}.tokens(9, {70}).to(at::kFloat) * 2 - 9;
  };
  Probe plain({70});
  PlainLion lion({{plain.parameters()}}, 0.125);
  for (int step = 0; step < 3; ++step) {
    lion.zero_grad();
    plain.loss({gradient(step)}).backward();
    lion.step();
  }
  for_every_mode([&](const Mode& mode) {
    for (const bool configured : {false, true}) {
      const auto model = std::make_shared<Probe>(std::vector<int64_t>{70});
      Engine engine =
          mode.engine(model, {"optimizer={type: 'Lion', params: {lr: 0.125, betas: [0.5, 0.75]}}"},
                      {.optimizer = configured ? OptimizerFactory() : maker<PlainLion>(0.125)});
      for (int step = 0; step < 3; ++step) {
        // All the weight lies on one rank, so that no third is ever rounded.
        engine.backward(engine.forward([&] { return model->loss({gradient(step)}); }),
                        {.weight = rank() == step % world_size() ? 1 : 0});
        engine.step();
      }
      EXPECT_TRUE(same_weights(engine.state_dict(), plain, 0));
    }
  });
}

TEST(SparseGradients, TrainAsTheirDenseValuesDo) {
  struct Table : Net {
    explicit Table(bool sparse) : rows(torch::nn::EmbeddingOptions(11, 5).sparse(sparse)) {
      register_module("rows", rows);
    }
    at::Tensor loss(const Batch& batch) override {
      return rows(batch.tokens(11, {4})).square().mean();
    }
    torch::nn::Embedding rows;
  };
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Table>(0, true);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Table>(0, false));
    expect_parity(engine, *model, reference, 4);
    const auto other = seeded<Table>(0, true);
    Engine opaque = mode.engine(other, {}, {.optimizer = maker<Ranger>(0.01)});
    EXPECT_THAT(refusal([&] { run_batch(opaque, *other); }),
                HasSubstr("\"rows.weight\" is sparse"));
  });
}

}  // namespace
}  // namespace tessera::testing
