#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

TEST(Habits, ThatWouldGoWrongAreReportedWithTheirReplacement) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    const auto sgd = std::make_shared<torch::optim::SGD>(model->parameters(), 0.1);
    const auto scheduler = std::make_shared<torch::optim::StepLR>(*sgd, 100);
    Engine engine = mode.engine(model, {}, {.optimizer = sgd, .scheduler = scheduler});
    const at::Tensor loss = engine.forward([&] { return model->loss({}); });
    EXPECT_THAT(refusal<std::exception>([&] { loss.backward(); }),
                HasSubstr("engine.backward(loss)"));
    run_batch(engine, *model);
    EXPECT_THAT(
        refusal<c10::Error>([&] { torch::nn::utils::clip_grad_norm_(model->parameters(), 1); }),
        HasSubstr("set gradient_clipping in the config"));
    EXPECT_THAT(refusal<c10::Error>([&] { sgd->step(); }), HasSubstr("Engine::step"));
    model->layers[0]->bias.mutable_grad() = at::ones({5});
    EXPECT_THAT(refusal([&] { engine.step(); }), HasSubstr("\"0.bias\" was set by hand"));
    scheduler->step();
    EXPECT_THAT(refusal([&] { engine.step(); }), HasSubstr("remove your scheduler->step()"));

    // None of that has cost the batch.
    engine.step();
    const auto plain = seeded<Mlp>(0);
    Reference reference(plain, 1, std::make_shared<torch::optim::SGD>(plain->parameters(), 0.1));
    reference.train(1);
    EXPECT_TRUE(same_weights(engine.state_dict(), *plain));
  });
}

TEST(Habits, ThatAreHarmlessChangeNothing) {
  for_each({.accumulations = {2}}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    const auto adamw = std::make_shared<torch::optim::AdamW>(model->parameters(), gentle_adamw());
    Engine engine = mode.engine(model, {}, {.optimizer = adamw});
    for (int batch = 0; batch < 6; ++batch) {
      adamw->zero_grad();
      run_batch(engine, *model);
      engine.step();
      adamw->step();
      model->zero_grad();
    }
    Reference reference(seeded<Mlp>(0), 2);
    reference.train(3);
    EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
  });
}

TEST(Habits, OfDroppingABatchWithZeroGradAreReported) {
  const auto model = seeded<Mlp>(0);
  Engine engine = Mode{.stage = 2}.engine(model);
  run_batch(engine, *model);
  model->zero_grad();
  EXPECT_THAT(refusal([&] { run_batch(engine, *model); }), HasSubstr("call Engine::zero_grad"));
  engine.zero_grad();
  Reference reference(seeded<Mlp>(0));
  expect_parity(engine, *model, reference, 2);
}

TEST(Habits, OfUnfreezingWhatNoOptimizerHasOrOfSavingAStockOptimizerAreReported) {
  const auto model = seeded<Mlp>(0);
  const auto sgd = std::make_shared<torch::optim::SGD>(model->layers[2]->parameters(),
                                                       torch::optim::SGDOptions(0.1).momentum(0.5));
  model->layers[0]->weight.set_requires_grad(false);
  Engine engine = Mode().engine(model, {}, {.optimizer = sgd});
  train(engine, *model, 1);
  engine.unfreeze({"0.weight"});
  EXPECT_THAT(refusal([&] { run_batch(engine, *model); }),
              HasSubstr("Engine::add_parameter_group"));
  std::stringstream archive;
  EXPECT_THAT(refusal([&] { torch::save(*sgd, archive); }), HasSubstr("engine.save_checkpoint"));
  engine.destroy();
  EXPECT_TRUE(sgd->state().empty());
}

TEST(ARefusedInitialize, LeavesItsArgumentsFitForACorrectedOne) {
  for_each({}, [](const Mode& mode) {
    Reference own(seeded<Mlp>(0));
    Reference reference(seeded<Mlp>(0));
    for (Reference* run : {&own, &reference}) {
      run->train(2);
      run->next_step = 0;
    }
    const std::vector<std::string> settings{"tessera.param_groups=[{match: ['*'], lr_mult: 2}]",
                                            "tessera.freeze=[{match: ['0'], until: 1}]"};
    const SchedulerFactory null = [](torch::optim::Optimizer& /*optimizer*/) { return nullptr; };
    EXPECT_THAT(refusal([&] {
                  mode.engine(own.model, settings, {.optimizer = own.optimizer, .scheduler = null});
                }),
                HasSubstr("returned null"));
    Engine engine = mode.engine(own.model, {}, {.optimizer = own.optimizer});
    expect_parity(engine, *own.model, reference, 2);
  });
}

TEST(AScheduleThatThrows, CostsNoUpdate) {
  const auto model = seeded<Mlp>(0);
  const auto table = [](int64_t update) { return std::array{1.0, 1.0}.at(update); };
  Engine engine = Mode{.stage = 3}.engine(model, {}, {.scheduler = table});
  EXPECT_THROW(train(engine, *model, 2), std::out_of_range);
  Reference reference(seeded<Mlp>(0));
  reference.train(2);
  EXPECT_EQ(engine.global_steps(), 2);
  EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
}

TEST(Habits, OfSteppingOrSavingTheConfigsOptimizerAreRefused) {
  Engine engine = Mode().engine(seeded<Mlp>(0));
  EXPECT_THAT(refusal([&] { engine.optimizer()->step(); }), HasSubstr("call engine.step()"));
  std::stringstream archive;
  EXPECT_THAT(refusal([&] { torch::save(*engine.optimizer(), archive); }),
              HasSubstr("holds this optimizer's state"));
}

TEST(Hyperparameters, ThatDifferBetweenRanksAreAnErrorBeforeAnythingMoves) {
  SKIP_UNLESS(world_size() > 1);
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    const auto own_rate = std::make_shared<torch::optim::SGD>(model->parameters(), 1 + rank());
    EXPECT_THAT(refusal<PeerError>([&] { mode.engine(model, {}, {.optimizer = own_rate}); }),
                HasSubstr("different hyperparameters in group 0"));
    Engine engine = mode.engine(model);
    auto& options =
        static_cast<torch::optim::AdamWOptions&>(engine.optimizer()->param_groups()[0].options());
    run_batch(engine, *model);
    if (rank() == 1) options.eps(0.5);
    EXPECT_THAT(refusal<PeerError>([&] { engine.step(); }), HasSubstr("0.999, 0.5,"));
    options.eps(1e-6);
    if (rank() == 1) engine.freeze({"1.bias"});
    EXPECT_THAT(refusal<PeerError>([&] { engine.step(); }), HasSubstr("whether \"1.bias\" trains"));
    engine.unfreeze({"1.bias"});
    engine.step();
    Reference reference(seeded<Mlp>(0));
    reference.train(1);
    EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
  });
}

TEST(Hyperparameters, OfASpreadOptimizerAreComparedInFull) {
  SKIP_UNLESS(world_size() > 1);
  struct Spread : torch::optim::AdamW, PerTensorOptimizer {
    using AdamW::AdamW;
  };
  const auto model = seeded<Mlp>(0);
  const auto spread = std::make_shared<Spread>(model->parameters(), gentle_adamw().eps(1 + rank()));
  EXPECT_THAT(refusal<PeerError>([&] { Mode().engine(model, {}, {.optimizer = spread}); }),
              HasSubstr("different options in group 0"));
}

}  // namespace
}  // namespace tessera::testing
