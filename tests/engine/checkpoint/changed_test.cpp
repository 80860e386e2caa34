// Runs that have changed: between their start and the save, between ranks, or before the resume.

#include "engine/files/safetensors.h"
#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

class AChangedRun : public ::testing::Test {
 protected:
  static std::shared_ptr<Probe> probe(size_t parameters = 2) {
    return std::make_shared<Probe>(std::vector<int64_t>(parameters, 65));
  }
  static void update(Engine& engine, int times = 1) {
    auto& model = dynamic_cast<Probe&>(*engine.module());
    for (int i = 0; i < times; ++i) {
      engine.backward(model.loss(std::vector(model.weights.size(), at::arange(65.0) - 9)));
      engine.step();
    }
  }
  Engine start(const std::vector<std::string>& settings = {}, EngineOptions options = {},
               const std::shared_ptr<Probe>& model = probe()) {
    options.log = log.sink();
    return Mode{.stage = 2}.engine(model, settings, options);
  }

  TemporaryFolder folder = TemporaryFolder::shared();
  const std::filesystem::path root = folder.path();
  Log log;
};

TEST_F(AChangedRun, ResumesThePlateauSchedulerThatFollowedANewGroup) {
  const PlateauSchedulerFactory plateau = [](torch::optim::Optimizer& its) {
    return std::make_shared<Plateau>(its, Plateau::min, 0.5F, 1);
  };
  Engine first = start({}, {.scheduler = plateau});
  first.step_scheduler(1);
  first.add_parameter_group({.match = {"p1"}, .lr = 0.5});
  first.save_checkpoint(root, {.tag = "outgrown"});
  first.set_scheduler(plateau);
  for (const double metric : {1, 2}) first.step_scheduler(metric);
  first.save_checkpoint(root);

  EXPECT_TRUE(start({}, {.scheduler = plateau}).load_checkpoint(root, {.tag = "outgrown"}));
  Engine resumed = start({}, {.scheduler = plateau});
  resumed.load_checkpoint(root);
  resumed.set_scheduler(plateau);
  resumed.step_scheduler(3);
  EXPECT_THAT(resumed.get_lr(), ElementsAre(5e-4, 0.25));
}

TEST_F(AChangedRun, RefusesAPlateauSchedulerThatWasBuiltBeforeANewGroup) {
  Engine engine = start();
  const auto early = std::make_shared<Plateau>(*engine.optimizer(), Plateau::min, 0.5F, 0);
  engine.add_parameter_group({.match = {"p1"}});
  engine.set_scheduler(early);
  EXPECT_THAT(log.text, HasSubstr("has gained groups"));
  EXPECT_THAT(refusal([&] { engine.step_scheduler(1); }), HasSubstr("has gained groups"));
}

TEST_F(AChangedRun, FollowsAChangedSchedulerThatBuildsOnItsRate) {
  const std::string cosine = "scheduler={type: 'CosineAnnealingLR', params: {T_max: 4}}";
  Engine first = start({cosine});
  update(first, 4);
  first.save_checkpoint(root);
  start({cosine}).load_checkpoint(root);
  EXPECT_THAT(log.text, Not(HasSubstr("has changed")));
  start({cosine, "scheduler.params.T_max=8"}).load_checkpoint(root);
  EXPECT_THAT(log.text, HasSubstr("goes on at the rate 0.0005 instead of 0\n"));
}

TEST_F(AChangedRun, IsStoppedBeforeItsScheduleDrivesTheMomentumTo1) {
  const std::string cycle = R"(scheduler={type: "OneCycle", params: {
      cycle_min_lr: 1e-4, cycle_max_lr: 1e-3, cycle_first_step_size: 1, cycle_min_mom: 0.25,
      cycle_max_mom: 0.5, decay_mom_rate: 0.5, decay_step_size: 1}})";
  Engine engine = start({cycle});
  EXPECT_THAT(log.text, Not(HasSubstr("cycle_momentum")));
  update(engine, 4);
  engine.save_checkpoint(root);
  for (const std::string remedy : {"decay_mom_rate=0", "cycle_momentum=false"}) {
    Engine mended = start({cycle, "scheduler.params." + remedy});
    mended.load_checkpoint(root);
    update(mended);
    EXPECT_THAT(mended.get_mom(), ElementsAre(remedy.starts_with("decay") ? 0.5 : 0.9));
  }
  Engine falling = start({cycle, "scheduler.params.decay_mom_rate=-2"});
  update(falling, 4);
  EXPECT_THAT(falling.get_mom(), ElementsAre(0));
  EXPECT_THAT(refusal([&] { update(engine); }), HasSubstr("to 1, which must stay below 1"));
  EXPECT_TRUE(engine.get_parameter("p0").isfinite().all().item<bool>());
  start({cycle, "optimizer={type: 'SGD'}"});
  EXPECT_THAT(log.text, HasSubstr("set cycle_momentum to false"));
}

TEST_F(AChangedRun, ResumesAFreezeThatNeverEnds) {
  Engine first = start();
  first.freeze({"p1"}, {.until_update = INT64_MAX});
  first.save_checkpoint(root);
  Engine resumed = start();
  resumed.load_checkpoint(root);
  EXPECT_TRUE(resumed.parameter_table()[1].frozen);
}

TEST_F(AChangedRun, LetsARegisteredStateRunTheModelAsItLoads) {
  Engine engine = start();
  int forwards = 0;
  engine.register_state(
      "cache", {.save = [] { return StateDict(); },
                .load = [&](const StateDict& /*saved*/) { engine.forward([&] { ++forwards; }); }});
  engine.save_checkpoint(root);
  engine.load_checkpoint(root);
  EXPECT_EQ(forwards, 1);
}

TEST_F(AChangedRun, GivesItsLastSchedulerTheSavedPositionEvenIfItIsTheOnlyOneNow) {
  const SchedulerFactory halving = [](torch::optim::Optimizer& its) {
    return std::make_shared<torch::optim::StepLR>(its, 3, 0.5);
  };
  Engine first = start();
  for (int i = 0; i < 2; ++i) first.set_scheduler(halving);
  update(first, 2);
  first.save_checkpoint(root);
  Engine resumed = start({}, {.scheduler = halving});
  resumed.load_checkpoint(root);
  for (Engine* engine : {&first, &resumed}) {
    engine->add_parameter_group({.match = {"p1"}, .lr = 0.5});
    engine->save_checkpoint(root);
    update(*engine, 2);
    EXPECT_THAT(engine->get_lr(), ElementsAre(5e-4, 0.25));
  }
}

TEST_F(AChangedRun, KeepsEachParametersDecayWhenTheRulesChangeOrder) {
  const std::string light = "{match: ['p0'], weight_decay: 0}";
  const std::string heavy = "{match: ['p1'], weight_decay: 0.5}";
  start({c10::str("tessera.param_groups=[", light, ", ", heavy, "]")}).save_checkpoint(root);
  Engine resumed = start({c10::str("tessera.param_groups=[", heavy, ", ", light, "]")});
  resumed.load_checkpoint(root);
  EXPECT_EQ(resumed.parameter_table()[0].weight_decay, 0);
  EXPECT_EQ(resumed.parameter_table()[1].weight_decay, 0.5);
  EXPECT_THAT(log.text, Not(HasSubstr("other hyperparameters")));
}

TEST_F(AChangedRun, DoesNotLoseTheGroupOfANewHead) {
  start().save_checkpoint(root);
  Engine grown = start({}, {}, probe(3));
  grown.add_parameter_group({.match = {"p2"}});
  EXPECT_THAT(
      refusal<FileError>([&] { grown.load_checkpoint(root, {.load_module_strict = false}); }),
      HasSubstr("add that group after loading"));
  EXPECT_EQ(grown.parameter_table()[2].optimizer, "");
}

TEST_F(AChangedRun, KeepsTheStateThatAConstructorBuiltForANewHead) {
  struct OwnAdagrad : torch::optim::Adagrad {
    using Adagrad::Adagrad;
  };
  const EngineOptions options{
      .optimizer = [](const Groups& groups) { return std::make_shared<OwnAdagrad>(groups); }};
  Engine first = start({}, options);
  update(first);
  first.save_checkpoint(root);
  Engine grown = start({}, options, probe(3));
  grown.load_checkpoint(root, {.load_module_strict = false});
  update(grown);
  EXPECT_EQ(grown.get_optimizer_state("p1")["step"].item<int64_t>(), 2);
  EXPECT_EQ(grown.get_optimizer_state("p2")["step"].item<int64_t>(), 1);
}

TEST_F(AChangedRun, ThawsWhatTheNewConfigFreezesForAWhileButNotWhatTheRunFrozeForGood) {
  const std::string rule = "tessera.freeze=[{match: ['p1'], until: 2}]";
  for (const bool for_good : {false, true}) {
    Engine first = for_good ? start({rule}) : start();
    if (for_good) first.freeze({"p1"});
    update(first);
    first.save_checkpoint(root);
    Engine resumed = start({rule});
    resumed.load_checkpoint(root);
    EXPECT_TRUE(resumed.parameter_table()[1].frozen);
    update(resumed);
    EXPECT_EQ(resumed.parameter_table()[1].frozen, for_good);
  }
}

TEST_F(AChangedRun, FindsTheStateOfATiedWeightUnderItsOtherName) {
  Engine first = start({}, {}, probe(1));
  update(first);
  first.save_checkpoint(root);
  const auto tied = std::make_shared<torch::nn::Module>();
  tied->register_parameter("p0", tied->register_parameter("head", at::ones({65})));
  Engine resumed = Mode().engine(tied);
  resumed.load_checkpoint(root);
  EXPECT_TRUE(identical(resumed.get_optimizer_state("head"), first.get_optimizer_state("p0")));
}

TEST_F(AChangedRun, IsToldOfStateThatNoOptimizerTakes) {
  const auto lamb_on = [](const char* name) {
    return c10::str("tessera.optimizers.lamb={match: ['", name, "'], optimizer: {type: 'Lamb'}}");
  };
  Engine first = start({lamb_on("p1")});
  first.freeze({"p0"});
  update(first);
  first.save_checkpoint(root);
  EXPECT_THAT(refusal<FileError>([&] { start({lamb_on("p0")}).load_checkpoint(root); }),
              HasSubstr("\"p1\" in the optimizer \"lamb\", and the engine in another"));
  start().load_checkpoint(root);
  EXPECT_THAT(log.text, HasSubstr("optimizer 'lamb' is not in this engine"));
}

TEST_F(AChangedRun, LoadsAfterItsScheduleHasRunPastItsEnd) {
  const ScheduleFunction root_of = [](int64_t update) {
    return std::sqrt(0.5 - static_cast<double>(update));
  };
  Engine first = start({}, {.scheduler = root_of});
  update(first);
  first.save_checkpoint(root);
  Engine resumed = start({}, {.scheduler = root_of});
  resumed.load_checkpoint(root);
  EXPECT_EQ(resumed.global_steps(), 1);
  EXPECT_THAT(refusal([&] { update(resumed); }), HasSubstr("a finite rate"));
}

TEST_F(AChangedRun, IsStoppedBeforeAHyperparameterThatIsNotFiniteReachesTheWeights) {
  Engine engine = start();
  auto& options = engine.optimizer()->param_groups()[0].options();
  static_cast<torch::optim::AdamWOptions&>(options).weight_decay(NAN);
  EXPECT_THAT(refusal([&] { update(engine); }), HasSubstr("make them all finite"));
  EXPECT_TRUE(near(engine.get_parameter("p0"), at::ones({65}), 0));
}

TEST_F(AChangedRun, StillClosesTheWindowThatItWasToClose) {
  Engine first = start({"gradient_accumulation_steps=4"});
  first.close_accumulation_window();
  first.save_checkpoint(root);
  Engine resumed = start({"gradient_accumulation_steps=4"});
  resumed.load_checkpoint(root);
  EXPECT_TRUE(resumed.is_gradient_accumulation_boundary());
}

TEST_F(AChangedRun, KeepsItsLastCheckpointWhenRanksWouldSaveDifferentTensors) {
  SKIP_UNLESS(world_size() > 1);
  Engine engine = start();
  engine.save_checkpoint(root, {.tag = "good"});
  std::optional<Ema> ema(std::in_place, engine, 0.5);
  if (rank() == 1) ema.reset();
  EXPECT_THAT(refusal<PeerError>([&] { engine.save_checkpoint(root, {.keep_last = 1}); }),
              HasSubstr("ranks 0 and 1 would save different tensors"));
  EXPECT_EQ(engine.load_checkpoint(root)->path, root / "good");
}

TEST_F(AChangedRun, TakesWeightsOnlyIfAllRanksReadTheSameCheckpoint) {
  SKIP_UNLESS(world_size() > 1);
  Engine engine = start();
  const std::filesystem::path before = engine.save_checkpoint(root);
  update(engine);
  const std::filesystem::path after = engine.save_checkpoint(root);
  const StateDict weights = engine.state_dict();
  EXPECT_THAT(refusal<PeerError>([&] { engine.load_weights(rank() == 0 ? before : after); }),
              HasSubstr("different checkpoints"));
  EXPECT_TRUE(identical(engine.state_dict(), weights));
}

TEST_F(AChangedRun, PublishesNoManifestThatIsTooDeepToLoad) {
  struct Nesting : Ranger {
    explicit Nesting(const Groups& groups) : Ranger(groups, 0.1) {}
    void save(torch::serialize::OutputArchive& archive) const override {
      c10::IValue value = 1;
      for (int depth = 0; depth < 16; ++depth) value = c10::ivalue::Tuple::create(value);
      archive.write("nest", value);
    }
  };
  Engine engine = start(
      {}, {.optimizer = [](const Groups& groups) { return std::make_shared<Nesting>(groups); }});
  EXPECT_THAT(refusal<FileError>([&] { engine.save_checkpoint(root); }),
              HasSubstr("too deeply nested"));
  EXPECT_FALSE(engine.load_checkpoint(root));
}

TEST(ExportedWeights, AreAlignedForReadersThatMapThem) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = std::make_shared<Probe>(std::vector<int64_t>{3});
  model->register_buffer("count", at::zeros({}, at::kLong));
  Mode().engine(model).save_16bit_model(folder.path(), at::kBFloat16);
  EXPECT_EQ(files::SafetensorsReader(folder.path() / "model.safetensors").find("count")->offset % 8,
            0);
}

}  // namespace
}  // namespace tessera::testing
