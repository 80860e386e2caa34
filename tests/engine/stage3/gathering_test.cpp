#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/engine/harness/reference.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

const Mode kStage3{.stage = 3};
/// A layer of this width has 2352 elements, which 1, 2 or 3 ranks share without padding.
constexpr int64_t kWidth = 48;
constexpr int64_t kLayerBytes = 4 * kWidth * (kWidth + 1);

struct Traced {
  Traced(size_t layers, std::vector<std::string> settings)
      : model(seeded<Mlp>(0, std::vector(layers + 1, kWidth))),
        engine(start(std::move(settings))) {}

  Engine start(std::vector<std::string> settings) {
    settings.insert(settings.begin(), {"tessera.unit_size=2400"});
    return kStage3.engine(
        model, settings, {.on_weights = [this](const WeightEvent& event) {
          bytes = event.bytes;
          peak = std::max(peak, event.total_bytes);
          events.push_back(c10::str(event.action == WeightEvent::Action::gather ? "+" : "-",
                                    event.module, " ", event.total_bytes / event.bytes));
        }});
  }

  /// The events of one forward, and of its backward, which also reaches the input.
  std::pair<std::vector<std::string>, std::vector<std::string>> step() {
    const at::Tensor x = at::ones({2, kWidth}).requires_grad_();
    const at::Tensor loss = engine.forward([&] { return model->forward(x).sum(); });
    std::vector<std::string> forward = std::exchange(events, {});
    engine.backward(loss);
    engine.step();
    return {forward, std::exchange(events, {})};
  }

  std::vector<std::string> events;
  int64_t bytes = 0;
  int64_t peak = 0;
  std::shared_ptr<Mlp> model;
  Engine engine;
};

TEST(Trace, OfThreeLayersWithNothingKeptHasOneUnitAtATime) {
  Traced run(3, {"zero_optimization.stage3_max_live_parameters=0"});
  for (int step = 0; step < 3; ++step) {
    const auto [forward, backward] = run.step();
    EXPECT_THAT(forward, ElementsAre("+0 1", "-0 0", "+1 1", "-1 0", "+2 1", "-2 0"));
    EXPECT_THAT(backward, ElementsAre("+2 1", "-2 0", "+1 1", "-1 0", "+0 1", "-0 0"));
  }
  // Two ranks pad the unit to a multiple of 32 elements.
  EXPECT_EQ(run.bytes, kLayerBytes + (world_size() == 2 ? 64 : 0));
}

TEST(Trace, OfThreeLayersShowsPrefetchingFromTheSecondStepAndTheLastUnitKept) {
  Traced run(3, {"zero_optimization.stage3_prefetch_bucket_size=2400",
                 "zero_optimization.stage3_max_reuse_distance=2400"});
  EXPECT_THAT(run.step().first, ElementsAre("+0 1", "-0 0", "+1 1", "-1 0", "+2 1"));
  for (int step = 0; step < 2; ++step) {
    const auto [forward, backward] = run.step();
    EXPECT_THAT(forward, ElementsAre("+0 1", "+1 2", "-0 1", "+2 2", "-1 1"));
    EXPECT_THAT(backward, ElementsAre("+1 2", "-2 1", "+0 2", "-1 1", "-0 0"));
  }
}

TEST(Trace, HasEachUnitOnceWhereOneIsTooLargeToPrefetch) {
  const auto model = seeded<Mlp>(0, std::vector<int64_t>{99, 13, 13, 99, 13, 13});
  std::vector<std::string> gathered;
  const auto note = [&](const WeightEvent& event) {
    if (event.action == WeightEvent::Action::gather) gathered.push_back(event.module);
  };
  Engine engine = kStage3.engine(model,
                                 {"zero_optimization.stage3_param_persistence_threshold=100",
                                  "zero_optimization.stage3_prefetch_bucket_size=400"},
                                 {.on_weights = note});
  train(engine, *model, 2);
  gathered.clear();
  engine.forward([&] { return model->loss({}); });
  EXPECT_THAT(gathered, ElementsAre("0.weight", "1", "2.weight", "3.weight", "4"));
}

TEST(Trace, ShowsTwoTensorsPrefetchedByDefaultHoweverLargeTheyAre) {
  Traced run(4,
             {"tessera.unit_size=100", "zero_optimization.stage3_param_persistence_threshold=100"});
  run.step();
  const auto [forward, backward] = run.step();
  EXPECT_THAT(forward, ElementsAre("+0.weight 1", "+1.weight 2", "+2.weight 3", "-0.weight 2",
                                   "+3.weight 3", "-1.weight 2", "-2.weight 1"));
  EXPECT_THAT(backward, ElementsAre("+2.weight 2", "+1.weight 3", "-3.weight 2", "+0.weight 3",
                                    "-2.weight 2", "-1.weight 1", "-0.weight 0"));
}

TEST(AnEvaluation, DoesNotRepeatTheGathersOfAGenerationLoop) {
  const TemporaryFolder folder;
  const auto model = seeded<Mlp>(0, std::vector(7, kWidth));
  const auto plain = seeded<Mlp>(0, std::vector(7, kWidth));
  // The first layer is also the last, like a tied embedding.
  const auto generate = [](Mlp& net, int tokens) {
    at::Tensor x = at::ones({1, kWidth});
    for (int i = 0; i < tokens; ++i) x = net.layers[0](net.forward(x));
    return x;
  };
  const std::filesystem::path path = folder.path() / "trace.json";
  {
    Engine engine =
        kStage3.engine(model, {"tessera.unit_size=2400", "tessera.trace=" + path.string()});
    const at::NoGradGuard no_grad;
    for (const int tokens : {9 + rank(), 1, 9, 12 - 4 * rank(), 9}) {
      EXPECT_TRUE(
          near(engine.forward([&] { return generate(*model, tokens); }), generate(*plain, tokens)));
    }
  }
  std::ifstream trace(std::filesystem::directory_iterator(folder.path())->path());
  std::vector<int> gathers{0};
  for (const auto& event : nlohmann::json::parse(trace)) {
    if (event.at("ph") != "X") continue;
    if (event.at("name").get<std::string>().starts_with("gather")) ++gathers.back();
    if (event.at("name") == "forward") gathers.push_back(0);
  }
  ASSERT_EQ(gathers.size(), 6);
  EXPECT_EQ(gathers[1], 7);
  EXPECT_LT(gathers[4], gathers[2] + 7);
}

// In the third step the last layer gets no gradient. The script stops at its reduction, until that
// of the next layer has to go and takes with it the gather that stands between them.
TEST(Trace, KeepsAPrefetchThatAReductionOvertakes) {
  Traced run(5, {"tessera.unit_size=1", "zero_optimization.stage3_prefetch_bucket_size=2400",
                 "zero_optimization.stage3_max_reuse_distance=0",
                 "zero_optimization.stage3_param_persistence_threshold=100"});
  for (int step = 0; step < 3; ++step) {
    const at::Tensor loss = run.engine.forward([&] {
      at::Tensor x = at::ones({2, kWidth}).requires_grad_();
      for (const auto& layer : run.model->layers) {
        const bool idle = step == 2 && &layer == &run.model->layers.back();
        x = x.mm(idle ? layer->weight.detach() : layer->weight).tanh();
      }
      return x.sum();
    });
    run.events.clear();
    run.engine.backward(loss);
    run.engine.step();
    if (step == 0) continue;
    EXPECT_THAT(run.events, ElementsAre("+4.weight 1", "+3.weight 2", "-4.weight 1", "+2.weight 2",
                                        "-3.weight 1", "+1.weight 2", "-2.weight 1", "+0.weight 2",
                                        "-1.weight 1", "-0.weight 0"))
        << "step " << step;
  }
}

TEST(AnObserverOfWeights, ThatThrowsIsReportedOnceAndCostsNothing) {
  const auto model = seeded<Mlp>(0);
  Log log;
  const auto observer = [](const WeightEvent& event) {
    if (event.action == WeightEvent::Action::release) throw std::runtime_error("bad luck");
  };
  Engine engine = kStage3.engine(model, {}, {.log = log.sink(), .on_weights = observer});
  Reference reference(seeded<Mlp>(0));
  expect_parity(engine, *model, reference, 2);
  EXPECT_THAT(log.text, HasSubstr("on_weights has thrown, and training goes on: bad luck"));
  EXPECT_EQ(log.text.find("bad luck"), log.text.rfind("bad luck"));
}

TEST(Limits, DecideHowMuchIsWholeAtOnce) {
  const auto peak_layers = [](const std::vector<std::string>& settings) {
    Traced run(8, settings);
    run.step();
    run.step();
    return run.peak / kLayerBytes;
  };
  const std::string key = "zero_optimization.stage3_";
  EXPECT_EQ(peak_layers({}), 4);
  EXPECT_EQ(peak_layers({key + "prefetch_bucket_size=0"}), 2);
  EXPECT_EQ(peak_layers({key + "max_live_parameters=1e9"}), 8);
  EXPECT_EQ(peak_layers({key + "max_live_parameters=1e9", key + "max_reuse_distance=0"}), 3);
  EXPECT_EQ(peak_layers({key + "max_live_parameters=5000", key + "prefetch_bucket_size=1e9"}), 2);
  EXPECT_EQ(peak_layers({key + "param_persistence_threshold=1e5"}), 0);
  EXPECT_GT(peak_layers({key + "param_persistence_threshold=1e5",
                         key + "model_persistence_threshold=5000"}),
            0);
}

TEST(Units, CanBeChosenByPattern) {
  Traced run(4, {"tessera.unit_size=1e6", "tessera.units=['2']",
                 "zero_optimization.stage3_max_live_parameters=0"});
  std::vector<std::string> names;
  for (const std::string& event : run.step().first) {
    if (event[0] == '+') names.push_back(event);
  }
  EXPECT_THAT(names, ElementsAre("+0 .. 1 1", "+2 1", "+3 1"));
}

TEST(Patterns, TakeBracketsAndBackslashesAsTheyAre) {
  const auto model = std::make_shared<torch::nn::Module>();
  for (const char* name : {"w[0]", "w0", "w\\1", "w1"})
    model->register_parameter(name, at::ones({2}));
  Engine engine = Mode{}.engine(model);
  engine.freeze({"?[0]", "*\\1"});
  std::vector<bool> frozen;
  for (const ParameterInfo& each : engine.parameter_table()) frozen.push_back(each.frozen);
  EXPECT_THAT(frozen, ElementsAre(true, false, true, false));
}

// F26
TEST(ReleasedWeights, AreFreedThoughBackwardHasSavedThem) {
  Traced run(8, {"zero_optimization.stage3_max_live_parameters=0"});
  run.step();
  const at::Tensor loss = run.engine.forward([&] { return run.model->loss({}); });
  const MemoryReport memory = run.engine.memory();
  EXPECT_EQ(memory.of(MemoryKind::gathered_weights).peak_bytes, run.bytes);
  EXPECT_EQ(memory.of(MemoryKind::weights).bytes, 8 * run.bytes / world_size());
  for (const auto& layer : run.model->layers) {
    EXPECT_EQ(layer->weight.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get(),
              nullptr);
  }
  run.engine.backward(loss);
}

// F26, by the allocator's own count.
TEST(ReleasedWeights, LeaveTheDevice) {
  const Modes modes{
      .stages = {3}, .offloads = {Offload::none, Offload::cpu}, .places = {Place::late}};
  for_each(modes, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0, std::vector(9, kWidth));
    Engine engine = mode.engine(
        model, {"tessera.unit_size=2400", "zero_optimization.stage3_max_live_parameters=0"});
    train(engine, *model, 2);
    const int64_t before = simulated_counters().live_bytes;
    const at::Tensor loss = engine.forward([&] { return model->loss(next_batch(engine)); });
    EXPECT_GT(loss.item<double>(), 0);
    EXPECT_LT(simulated_counters().live_bytes - before, 2 * kLayerBytes);
    engine.backward(loss);
  });
}

// F21
TEST(ATouchOutsideAnyScope, NamesTheWeightAndTheRemedy) {
  Traced run(2, {});
  const at::Tensor view = run.engine.forward([&] { return run.model->layers[1]->weight[0]; });
  const auto names_it = AllOf(HasSubstr("\"1.weight\""), HasSubstr("Engine::with_gathered"));
  EXPECT_THAT(refusal<c10::Error>([&] { run.model->layers[1]->weight + 1; }), names_it);
  EXPECT_THAT(refusal<c10::Error>([&] { view.sum(); }), names_it);
  EXPECT_THAT(run.model->layers[1]->weight.sizes().vec(), ElementsAre(kWidth, kWidth));
}

TEST(AGatheredScope, ReadsChosenWeightsAndKeepsRankZerosEdits) {
  for_each_stage_and_offload([](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model, {"tessera.unit_size=1"});
    const auto plain = seeded<Mlp>(0);
    Reference reference(plain);
    expect_parity(engine, *model, reference, 2);
    engine.with_gathered({"1.weight", "2"}, [&] {
      EXPECT_TRUE(near(model->layers[2]->weight, plain->layers[2]->weight));
      const at::Tensor loss =
          engine.forward([&] { return model->loss({.device = mode.device()}); });
      EXPECT_TRUE(near(loss, plain->loss({})));
      model->layers[1]->weight.data().mul_(2);
      EXPECT_TRUE(near(engine.get_parameter("1.weight"), plain->layers[1]->weight * 2));
      if (rank() != 0) model->layers[1]->weight.data().neg_();
    });
    EXPECT_EQ(engine.memory().of(MemoryKind::gathered_weights).bytes, 0);
    plain->layers[1]->weight.data().mul_(2);
    expect_parity(engine, *model, reference, 2);
  });
}

// F25
TEST(Ema, FollowsTheWeightsShardByShardAndCanStandInForThem) {
  const auto body = [](const Mode& mode) {
    const std::vector<int64_t> widths(9, 20);
    const auto model = seeded<Mlp>(0, widths);
    int64_t peak = 0;
    Engine engine = mode.engine(model, {}, {.on_weights = [&](const WeightEvent& event) {
                                  peak = std::max(peak, event.total_bytes);
                                }});
    Ema ema(engine, 0.75);
    const auto plain = seeded<Mlp>(0, widths);
    const auto average = seeded<Mlp>(0, widths);
    Reference reference(plain);
    for (int step = 0; step < 4; ++step) {
      expect_parity(engine, *model, reference, 1);
      ema.update();
      for (const auto& item : average->named_parameters()) {
        item.value().data().lerp_(plain->named_parameters()[item.key()].data(), 0.25);
      }
      ema.with_weights([&] {
        const at::Tensor loss =
            engine.forward([&] { return model->loss({.device = mode.device()}); });
        EXPECT_TRUE(near(loss, average->loss({}), 1e-6));
        EXPECT_THAT(refusal([&] { engine.backward(loss); }), HasSubstr("Ema::with_weights"));
      });
    }
    EXPECT_TRUE(same_weights(ema.state_dict(), *average, 1e-6));
    EXPECT_LT(peak, 4 * 8 * 420 / 2);
    EXPECT_THROW(ema.with_weights([] { throw std::runtime_error("stop"); }), std::runtime_error);
    expect_parity(engine, *model, reference, 1);
  };
  for_each_stage_and_offload(body);
  for_each({.stages = {3}, .offloads = {Offload::nvme}, .places = {Place::cpu, Place::early}},
           body);
}

TEST(TheTimeline, IsChromeTraceJsonWithComputeCollectivesTransfersAndPeaks) {
  const TemporaryFolder folder;
  const Mode mode{.stage = 3, .offload = Offload::nvme};
  const auto model = seeded<Mlp>(0);
  model->register_parameter("a \"name\"\n", at::ones({300}));
  {
    Engine engine =
        mode.engine(model, {"tessera.trace=" + (folder.path() / "run/trace.json").string()});
    train(engine, *model, 2);
  }
  const std::string name =
      world_size() > 1 ? c10::str("trace.rank", rank(), ".json") : "trace.json";
  std::set<std::string> seen;
  for (const nlohmann::json& event :
       nlohmann::json::parse(std::ifstream(folder.path() / "run" / name))) {
    EXPECT_EQ(event.at("pid"), rank());
    seen.insert(c10::str(event.at("ph").get<std::string>(), event.value("tid", 0), " ",
                         event.at("name").get<std::string>()));
  }
  EXPECT_THAT(seen,
              ::testing::IsSupersetOf({"X0 forward", "X0 backward", "X0 step", "X1 gather 0 .. 2",
                                       "X1 reduce 0 .. 2", "X2 swap in", "X3 swap out",
                                       "i0 release 0 .. 2", "C0 peak bytes: nvme"}));
}

}  // namespace
}  // namespace tessera::testing
