#include "tests/engine/checkpoint/folders.h"

namespace tessera::testing {
namespace {

using Settings = std::vector<std::string>;

Settings with_bits(int masters, int moments, Settings more = {}) {
  more.push_back(c10::str("tessera.master_bits=", masters));
  more.push_back(c10::str("tessera.moment_bits=", moments));
  return more;
}

/// A run whose gradients are the same to the bit on any number of ranks: rank 0's, in any dtype.
struct Dictated {
  Dictated(const Mode& mode, Settings settings, const EngineOptions& options = {})
      : engine(mode.engine(model, (settings.emplace_back("gradient_allreduce_op=sum"), settings),
                           options)) {}

  void train_until(int64_t steps) {
    while (engine.global_steps() < steps) {
      std::vector<at::Tensor> gradients;
      for (const int64_t size : sizes) {
        const Batch batch{.step = engine.global_steps()};
        const at::Tensor values =
            (batch.normal({size}) * 8).round() * (batch.normal({size}, 1).round() - 6).exp2();
        // Offloaded gradients leave the device as a 16-bit mean, here of up to three ranks.
        gradients.push_back(values * (engine.rank() == 0 ? 3 : 0));
      }
      engine.backward(engine.forward([&] { return model->loss(gradients); }));
      ASSERT_EQ(engine.step(), StepResult::applied);
    }
  }

  StateDict everything() {
    StateDict all = engine.state_dict();
    for (const std::string& name : all.keys()) {
      for (const auto& each : engine.get_optimizer_state(name))
        all.insert(name + "." + each.key(), each.value());
    }
    return all;
  }

  std::vector<int64_t> sizes = {5, 0, 4999, 16, 70};
  std::shared_ptr<Probe> model = std::make_shared<Probe>(sizes);
  Engine engine;
};

const Mode kPlainBf16{.dtype = at::kBFloat16};

StateDict trained_alone(const Mode& mode, const Settings& settings, int64_t steps) {
  Dictated alone({.place = mode.place, .dtype = mode.dtype}, settings,
                 {.world = World::single_process()});
  alone.train_until(steps);
  return alone.everything();
}

TEST(CompactState, IsTheSameToTheBitOnAnyLayoutAndAcrossAResume) {
  const std::array optimizers = {"optimizer.type=AdamW", "optimizer={type: 'Lion'}",
                                 "optimizer={type: 'SGD', params: {lr: 0.01, momentum: 0.9}}"};
  const std::array formats = {std::pair(24, 8), std::pair(16, 16), std::pair(32, 8),
                              std::pair(24, 32)};
  size_t turn = 0;
  const auto body = [&](const Mode& mode) {
    const auto [masters, moments] = formats.at(turn % formats.size());
    const Settings settings = with_bits(
        masters, moments, {optimizers.at(turn % optimizers.size()), "fp16.initial_scale_power=2"});
    SCOPED_TRACE(::testing::PrintToString(settings));
    const TemporaryFolder folder = TemporaryFolder::shared();
    Dictated first(mode, settings, {.threads = 1 + static_cast<int>(turn % 2)});
    first.train_until(2);
    first.engine.save_checkpoint(folder.path(), {.asynchronous = turn % 5 == 0});
    first.train_until(4);
    first.engine.wait_for_checkpoint();
    const StateDict expected = trained_alone(mode, settings, 4);
    EXPECT_TRUE(identical(first.everything(), expected));

    const EngineOptions alone{.world = World::single_process()};
    Dictated second({.stage = 3 - mode.stage, .place = mode.place, .dtype = mode.dtype}, settings,
                    ++turn % 3 == 0 ? alone : EngineOptions());
    second.engine.load_checkpoint(folder.path());
    second.train_until(4);
    EXPECT_TRUE(identical(second.everything(), expected));
  };
  for_each({.dtypes = {at::kBFloat16}}, body);
  for_each({{1, 2, 3}, {Offload::cpu, Offload::nvme}, {Place::late}, {1}, {at::kBFloat16}}, body);
  for_each({{2, 3}, {Offload::none, Offload::cpu}, {Place::early}, {1}, {at::kHalf}}, body);
}

TEST(CompactState, FollowsFp32StateOnAverageAndDependsOnItsSeed) {
  const Settings slow{"optimizer.params.lr=1e-5", "optimizer.params.weight_decay=10"};
  const at::Tensor exact = trained_alone(kPlainBf16, slow, 30)["p2"] - 1;
  for (const auto& [masters, moments] : {std::pair(24, 8), std::pair(16, 16)}) {
    Settings settings = with_bits(masters, moments, slow);
    const at::Tensor moved = trained_alone(kPlainBf16, settings, 30)["p2"] - 1;
    EXPECT_NEAR((moved.mean() / exact.mean()).item<double>(), 1, 0.05);
    settings.emplace_back("tessera.rounding_seed=1");
    EXPECT_FALSE(moved.equal(trained_alone(kPlainBf16, settings, 30)["p2"] - 1));
  }
}

// Its rows share their blocks with rows whose gradients are a million times as large.
TEST(CompactState, MovesARowThatIsRarelyUsedNoFurtherThanFp32StateDoes) {
  const auto rare_movement = [](const Settings& settings) {
    const auto model = std::make_shared<Probe>(std::vector<int64_t>{1000});
    Engine engine = kPlainBf16.engine(model, settings, {.world = World::single_process()});
    const at::Tensor is_rare = at::arange(1000).remainder(10) < 5;
    for (int64_t step = 0; step < 300; ++step) {
      const at::Tensor size = step % 150 == 3 ? at::logspace(-6, 0, 1000) : at::zeros({1000});
      const at::Tensor gradient = at::where(is_rare, size, Batch{.step = step}.normal({1000}));
      engine.backward(engine.forward([&] { return model->loss({gradient}); }));
      engine.step();
    }
    return 1 - engine.get_parameter("p0").masked_select(is_rare);
  };
  const Settings settings{"optimizer.params={lr: 1e-3, eps: 1e-12, weight_decay: 0}"};
  const at::Tensor ratios = rare_movement(with_bits(24, 8, settings)) / rare_movement(settings);
  EXPECT_LT(ratios.max().item<double>(), 1.5);
  EXPECT_NEAR(ratios.slice(0, 300).mean().item<double>(), 1, 0.02);
}

int64_t bytes_in(const fs::path& folder) {
  int64_t bytes = 0;
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() == ".safetensors") bytes += static_cast<int64_t>(file.file_size());
  }
  return bytes;
}

TEST(CompactState, IsSavedCompactlyAndConvertsOnLoad) {
  const Mode mode{.stage = 2, .dtype = at::kBFloat16};
  const std::array formats = {std::tuple(32, 32, 12.0), std::tuple(24, 8, 5.125),
                              std::tuple(16, 16, 6.0)};
  std::optional<double> other_bytes;
  for (const auto& [masters, moments, bytes_each] : formats) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    Dictated saved(mode, with_bits(masters, moments));
    saved.train_until(3);
    const fs::path tag = saved.engine.save_checkpoint(folder.path());
    const double rest = static_cast<double>(bytes_in(tag)) - 5090 * bytes_each;
    EXPECT_NEAR(rest, other_bytes.emplace(other_bytes.value_or(rest)), 2500);
    EXPECT_THAT(text_of(tag / "manifest.json"),
                HasSubstr(masters == 24 ? "\"version\":2" : "\"version\":1"));
    const StateDict before = saved.everything();

    for (const auto& [to_masters, to_moments, unused] : formats) {
      Dictated loaded(mode, with_bits(to_masters, to_moments));
      loaded.engine.load_checkpoint(folder.path());
      for (const auto& each : loaded.everything()) {
        const bool is_master = each.key().find('.') == std::string::npos;
        const int bits = is_master ? to_masters : to_moments;
        const double error = bits >= (is_master ? masters : moments) ? 0
                             : bits == 24                            ? 0x1p-15
                             : bits == 16                            ? 0x1p-8
                                                                     : 0x1p-4;
        EXPECT_TRUE(each.value().allclose(before[each.key()], error, error * 1e-3))
            << each.key() << " from " << masters << " to " << to_masters;
      }
      loaded.train_until(4);
    }
    on_rank_0([&] {
      export_weights(tag, folder.path() / "all.safetensors");
      Dictated other(kPlainBf16, {}, {.world = World::single_process()});
      other.engine.load_weights(folder.path() / "all.safetensors");
      EXPECT_TRUE(other.engine.get_parameter("p2").equal(before["p2"]));
    });
  }
}

// Two ranks saved the fixture from this model, at stage 2 after 3 steps. It never changes.
TEST(TheVersion2Fixture, LoadsWholeAndTrainsOn) {
  Dictated resumed({.stage = 3, .dtype = at::kBFloat16}, with_bits(24, 8));
  ASSERT_TRUE(resumed.engine.load_checkpoint(TESSERA_FIXTURES "/version2"));
  const StateDict all = resumed.everything();
  for (const auto& [name, sum] :
       {std::pair("p2", 4998.69109153748), std::pair("p2.exp_avg", 4.67788696289062),
        std::pair("p2.exp_avg_sq", 2.6793515086174)}) {
    EXPECT_NEAR(all[name].to(at::kDouble).sum().item<double>() / sum, 1, 1e-12) << name;
  }
  resumed.train_until(4);
}

TEST(CompactState, TakesEditsAndFeedsTheEma) {
  for_each({{1, 3}, {Offload::none, Offload::cpu}, {Place::late}, {1}, {at::kBFloat16}},
           [](const Mode& mode) {
             Dictated run(mode, with_bits(24, 8));
             Engine& engine = run.engine;
             run.train_until(2);
             const StateDict before = run.everything();
             const StateDict state = engine.get_optimizer_state("p2");
             engine.reset_optimizer_state({"p2"});
             engine.set_parameter("p2", at::zeros({4999}));
             engine.set_optimizer_state({"p2"}, state);
             engine.set_parameter("p2", before["p2"]);
             EXPECT_TRUE(identical(run.everything(), before));

             Ema ema(engine, 0.5);
             ema.with_weights([] {});
             run.train_until(3);
             ema.update();
             EXPECT_TRUE(identical(run.everything(), trained_alone(mode, with_bits(24, 8), 3)));
             EXPECT_TRUE(near(ema.state_dict()["p2"],
                              (before["p2"] + engine.get_parameter("p2")) / 2, 1e-7));

             engine.with_gathered({"p2"}, [&] { run.model->weights[2].data().zero_(); });
             EXPECT_EQ(engine.get_parameter("p2").count_nonzero().item<int>(), 0);
             engine.with_gathered({"p2"}, [&] { run.model->weights[2].data().fill_(3); });
             run.train_until(4);
             EXPECT_TRUE(near(engine.get_parameter("p2"), at::full({4999}, 3.0), 0x1p-7 + 2e-3));
           });
}

TEST(CompactState, TakesTheBytesThatItPromises) {
  for (const auto& [masters, moments, master_bytes, moment_bytes] :
       {std::tuple(24, 8, 1.0, 2.125), std::tuple(16, 16, 0.0, 4.0)}) {
    Dictated run(kPlainBf16, with_bits(masters, moments));
    run.train_until(1);
    const MemoryReport memory = run.engine.memory();
    const double parameters = static_cast<double>(memory.of(MemoryKind::weights).bytes) / 2;
    EXPECT_EQ(memory.of(MemoryKind::masters).bytes, master_bytes * parameters);
    EXPECT_EQ(memory.of(MemoryKind::optimizer_state).bytes, moment_bytes * parameters);
  }
}

TEST(CompactState, ServesAnOptimizerFromCodeOrRefusesItByName) {
  namespace lib = torch::optim;
  const auto from_code = [](auto make) {
    return EngineOptions{.optimizer = OptimizerFactory(make)};
  };
  Dictated own(kPlainBf16, with_bits(24, 8), from_code([](const Groups& groups) {
                 return std::make_shared<lib::AdamW>(groups, gentle_adamw());
               }));
  own.train_until(2);
  EXPECT_TRUE(identical(own.everything(), trained_alone(kPlainBf16, with_bits(24, 8), 2)));
  static_cast<lib::AdamWOptions&>(own.engine.optimizer()->param_groups()[0].options())
      .amsgrad(true);
  EXPECT_THAT(refusal([&] { own.train_until(3); }), HasSubstr("tessera.moment_bits 8 cannot work"));

  const EngineOptions adagrad =
      from_code([](const Groups& groups) { return std::make_shared<lib::Adagrad>(groups); });
  EXPECT_NO_THROW(Dictated(kPlainBf16, with_bits(24, 32), adagrad).train_until(1));
  EXPECT_THAT(refusal([&] { Dictated(kPlainBf16, with_bits(32, 16), adagrad); }),
              AllOf(HasSubstr("moment_bits 16"), HasSubstr("Adagrad")));
  const EngineOptions lbfgs =
      from_code([](const Groups& groups) { return std::make_shared<lib::LBFGS>(groups); });
  EXPECT_THAT(refusal([&] { Dictated(kPlainBf16, with_bits(16, 32), lbfgs); }),
              AllOf(HasSubstr("master_bits 16"), HasSubstr("LBFGS")));
  const auto wide = std::make_shared<Mlp>();
  wide->to(at::kDouble);
  EXPECT_THAT(refusal([&] { Mode().engine(wide, with_bits(32, 8)); }), HasSubstr("in fp64"));
}

}  // namespace
}  // namespace tessera::testing
