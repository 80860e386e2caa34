// Changes of optimizer state, through `state()` and through the engine's calls.

#include <sstream>

#include "tests/engine/every_mode.h"
#include "tests/engine/harness/optimizers.h"

namespace tessera::testing {
namespace {

using Moments = torch::optim::AdamWParamState;

struct SpreadLamb : Saving<PlainLamb>, PerTensorOptimizer {
  using Saving::Saving;
};

/// Each keeps `Moments`: one is fused, one runs whole and one is spread.
const std::map<std::string, OptimizerFactory>& keepers() {
  static const std::map<std::string, OptimizerFactory> kAll = {
      {"fused",
       [](const Groups& groups) {
         return std::make_shared<torch::optim::AdamW>(groups, gentle_adamw());
       }},
      {"whole",
       [](const Groups& groups) { return std::make_shared<Saving<PlainLamb>>(groups, 0.01); }},
      {"spread", [](const Groups& groups) { return std::make_shared<SpreadLamb>(groups, 0.01); }}};
  return kAll;
}

/// An engine and plain LibTorch, with the same model and optimizer.
struct Twins {
  Twins(const Mode& mode, const OptimizerFactory& make,
        const std::vector<std::string>& settings = {})
      : engine(mode.engine(model, settings, {.optimizer = settings.empty() ? make : nullptr})),
        reference(plain, 1, make(one_group(*plain))) {}

  void expect_alike(int64_t steps = 2) { expect_parity(engine, *model, reference, steps); }
  int64_t steps_of(const std::string& name) {
    return engine.get_optimizer_state(name)["step"].item<int64_t>();
  }
  template <class Entry = Moments>
  Entry& plain_entry(const at::Tensor& parameter) {
    return static_cast<Entry&>(*reference.optimizer->state().at(parameter.unsafeGetTensorImpl()));
  }
  /// Does the same to both, but to the engine's only on `by`, if that is a rank.
  void edit(int by, const std::function<void(torch::optim::Optimizer&, Mlp&)>& change) {
    if (by < 0 || by == rank()) change(*engine.optimizer(), *model);
    change(*reference.optimizer, *plain);
  }

  std::shared_ptr<Mlp> model = seeded<Mlp>(0);
  std::shared_ptr<Mlp> plain = seeded<Mlp>(0);
  Engine engine;
  Reference reference;
};

constexpr int kAllRanks = -1;

/// Runs `body` for each kind of optimizer, with every rank as the editor and with each end alone.
void for_each_editor(const std::function<void(Twins&, int)>& body) {
  for (const auto& keeper : keepers()) {
    for (const int by : std::set{kAllRanks, 0, world_size() - 1}) {
      SCOPED_TRACE(c10::str(keeper.first, ", by ", by));
      for_each({.stages = {0, 3}}, [&](const Mode& mode) {
        Twins twins(mode, keeper.second);
        body(twins, by);
      });
    }
  }
}

TEST(StateThatIsErasedOrCleared, StartsAgain) {
  for_each_editor([](Twins& twins, int by) {
    twins.expect_alike(3);
    // Beside rank 0, an optimizer that runs whole has nothing to erase.
    if (twins.engine.world().all_reduce(twins.engine.optimizer()->state().empty() && rank() == by))
      return;
    twins.edit(by, [](torch::optim::Optimizer& optimizer, Mlp& net) {
      for (const auto& layer : {net.layers[1], net.layers[2]}) {
        optimizer.state().erase(layer->weight.unsafeGetTensorImpl());
      }
    });
    twins.expect_alike(3);
    EXPECT_EQ(twins.steps_of("1.weight"), 3);
    EXPECT_EQ(twins.steps_of("1.bias"), 6);
    twins.edit(by, [](torch::optim::Optimizer& optimizer, Mlp&) { optimizer.state().clear(); });
    EXPECT_TRUE(twins.engine.get_optimizer_state("0.bias").is_empty());
    twins.expect_alike();
  });
}

TEST(StateThatIsInsertedOrReplaced, IsWhatTheNextUpdateUses) {
  const auto insert = [](torch::optim::Optimizer& optimizer, Mlp& net) {
    int64_t steps = 0;
    for (const at::Tensor& each : net.parameters()) {
      auto entry = std::make_unique<Moments>();
      const at::Tensor ramp = at::linspace(0.1, 0.2, each.numel()).view(each.sizes());
      entry->step(steps++).exp_avg(ramp).exp_avg_sq(ramp / 2);
      optimizer.state()[each.unsafeGetTensorImpl()] = std::move(entry);
    }
  };
  for_each_editor([&](Twins& twins, int by) {
    for (int round = 0; round < 2; ++round) {
      twins.edit(by, insert);
      twins.expect_alike();
      EXPECT_EQ(twins.steps_of("1.weight"), 4);
    }
  });
}

TEST(StateThatIsLoadedWithLibTorch, IsWhatTheNextUpdateUses) {
  for_each_editor([](Twins& twins, int by) {
    twins.expect_alike();
    std::stringstream file;
    torch::save(*twins.reference.optimizer, file);
    twins.expect_alike();
    twins.edit(by, [&](torch::optim::Optimizer& optimizer, Mlp&) {
      std::stringstream copy(file.str());
      torch::load(optimizer, copy);
    });
    twins.expect_alike();
    EXPECT_EQ(twins.steps_of("2.bias"), 4);
  });
}

TEST(StateThatOneRankBringsToInitialize, Counts) {
  for (const auto& keeper : keepers()) {
    SCOPED_TRACE(keeper.first);
    const auto warmed_up = [&] {
      const auto net = seeded<Mlp>(0);
      Reference run(net, 1, keeper.second(one_group(*net)));
      run.train(2);
      run.next_step = 0;
      return run;
    };
    Reference own = warmed_up();
    if (rank() != 0) own.optimizer->state().clear();
    Engine engine = Mode{.stage = 2}.engine(own.model, {}, {.optimizer = own.optimizer});
    Reference reference = warmed_up();
    expect_parity(engine, *own.model, reference, 2);
    engine.reset_optimizer_state({"*"});
    reference.optimizer->state().clear();
    expect_parity(engine, *own.model, reference, 2);
  }
}

TEST(AFusedOptimizersEntries, ShowTheirStepsAndTakeNewFieldsButHaveNoValues) {
  Twins twins({.stage = 2}, keepers().at("fused"));
  twins.expect_alike();
  auto& entries = twins.engine.optimizer()->state();
  const auto key = [&](int layer) {
    return twins.model->layers[layer]->bias.unsafeGetTensorImpl();
  };
  const auto entry = [&]() -> Moments& { return static_cast<Moments&>(*entries.at(key(0))); };
  EXPECT_EQ(entry().step(), 2);
  EXPECT_THAT(refusal<c10::Error>([&] { entry().exp_avg().zero_(); }),
              HasSubstr("Engine::set_optimizer_state"));
  EXPECT_THAT(refusal([&] { entries.at(key(0))->clone(); }), HasSubstr("get_optimizer_state"));
  twins.edit(0, [](torch::optim::Optimizer& optimizer, Mlp& net) {
    auto& own = *optimizer.state().at(net.layers[0]->bias.unsafeGetTensorImpl());
    static_cast<Moments&>(own).step(0).exp_avg(at::ones({5}));
  });
  twins.expect_alike();

  // What is refused costs neither the batch nor the state.
  run_batch(twins.engine, *twins.model);
  const auto refused = [&] { return refusal<Error>([&] { twins.engine.step(); }); };
  if (rank() == 0) std::swap(entries.at(key(0)), entries.at(key(1)));
  EXPECT_THAT(refused(), HasSubstr("was copied or moved within state()"));
  if (rank() == 0) entry().exp_avg(at::ones({4}));
  EXPECT_THAT(refused(), HasSubstr("\"exp_avg\" in the shape [4]"));
  if (rank() == 0) entries[key(0)] = std::make_unique<torch::optim::SGDParamState>();
  EXPECT_THAT(refused(), HasSubstr("is a torch::optim::SGDParamState"));
  if (world_size() > 1) {
    entry().step(10 + rank());
    EXPECT_THAT(refused(), HasSubstr("state of \"0.bias\" differently"));
  }
  twins.engine.step();
  twins.reference.train(1);
  twins.expect_alike();
}

TEST(ASpreadOptimizersEntries, RefuseToBeEditedOrSavedWhereTheyHaveNoValues) {
  SKIP_UNLESS(world_size() > 1);
  Twins twins({.stage = 1}, keepers().at("spread"));
  twins.expect_alike();
  const auto clear_all = [&] {
    for (auto& entry : twins.engine.optimizer()->state()) {
      static_cast<Moments&>(*entry.second).exp_avg().zero_();
    }
  };
  EXPECT_THAT(refusal<c10::Error>(clear_all), HasSubstr("Engine::set_optimizer_state"));
  std::stringstream file;
  EXPECT_THAT(refusal<c10::Error>([&] { torch::save(*twins.engine.optimizer(), file); }),
              HasSubstr("Engine::save_checkpoint"));
}

TEST(TheEnginesCalls, ResetAndSetStateOnEveryStageAndTier) {
  const auto exercise = [](Twins& twins) {
    twins.expect_alike();
    twins.engine.reset_optimizer_state({"1", "0.bias"});
    const Mlp& plain = *twins.plain;
    for (const at::Tensor& each :
         {plain.layers[1]->weight, plain.layers[1]->bias, plain.layers[0]->bias}) {
      twins.reference.optimizer->state().erase(each.unsafeGetTensorImpl());
    }
    EXPECT_TRUE(twins.engine.get_optimizer_state("1.weight").is_empty());
    twins.expect_alike();

    const at::Tensor ramp = at::linspace(0, 1, 35).view({7, 5}).t();
    twins.engine.set_optimizer_state({"0.weight"}, {{"exp_avg", ramp + rank()}});
    twins.engine.set_optimizer_state(
        {"*.weight"}, {{"exp_avg_sq", at::scalar_tensor(0.5)}, {"step", at::scalar_tensor(7)}});
    twins.plain_entry(plain.layers[0]->weight).exp_avg().copy_(ramp);
    for (const auto& layer : plain.layers) {
      twins.plain_entry(layer->weight).step(7).exp_avg_sq().fill_(0.5);
    }
    twins.expect_alike();
  };
  for_every_mode([&](const Mode& mode) {
    for (const auto& [name, make] : keepers()) {
      SCOPED_TRACE(name);
      Twins twins(mode, make);
      exercise(twins);
    }
  });
  Twins lamb({.stage = 3}, keepers().at("whole"),
             {"optimizer={type: 'Lamb', params: {lr: 0.01, eps: 1e-6, bias_correction: false}}"});
  exercise(lamb);
}

TEST(TheEnginesCalls, CarryStateIntoANewEngineAndThroughACheckpoint) {
  std::vector<std::pair<std::string, OptimizerFactory>> sources;
  for (const auto& keeper : keepers()) sources.emplace_back("{type: 'Adam'}", keeper.second);
  for (const char* section :
       {"{type: 'SGD', params: {momentum: 0.5, dampening: 0.5}}", "{type: 'Lion'}",
        "{type: 'Adagrad', params: {initial_accumulator_value: 0.1}}", "{type: 'Lamb'}",
        "{type: 'RMSprop', params: {momentum: 0.5, centered: true}}", "{type: 'Muon'}"}) {
    sources.emplace_back(section, nullptr);
  }
  for (const auto& source : sources) {
    SCOPED_TRACE(source.first);
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto start = [&](int stage) {
      return Mode{.stage = stage}.engine(seeded<Mlp>(0), {"optimizer=" + source.first},
                                         {.optimizer = source.second});
    };
    const auto go_on = [](Engine& engine) {
      train(engine, dynamic_cast<Mlp&>(*engine.module()), 2);
      return engine.state_dict();
    };
    Engine first = start(2);
    const StateDict weights = go_on(first);
    first.save_checkpoint(folder.path());
    Engine second = start(2);
    second.load_checkpoint(folder.path(), {.load_optimizer_states = false});
    for (const std::string& name : weights.keys()) {
      second.set_optimizer_state({name}, first.get_optimizer_state(name));
    }
    // An edit that no update has seen yet is saved too.
    for (Engine* engine : {&first, &second}) {
      engine->optimizer()->state().erase(engine->module()->parameters()[1].unsafeGetTensorImpl());
    }
    const TemporaryFolder other = TemporaryFolder::shared();
    second.save_checkpoint(other.path());
    Engine third = start(2);
    third.load_checkpoint(other.path());
    const StateDict expected = go_on(first);
    EXPECT_TRUE(identical(go_on(second), expected));
    EXPECT_TRUE(identical(go_on(third), expected));
  }
}

TEST(TheEnginesCalls, GiveBackWhatAConstructorBuilt) {
  using torch::optim::Adagrad;
  struct OwnAdagrad : Adagrad {
    using Adagrad::Adagrad;
  };
  const auto options = torch::optim::AdagradOptions(0.01).initial_accumulator_value(0.1);
  for (const bool fused : {false, true}) {
    Twins twins({.stage = 3}, [&](const Groups& groups) -> OptimizerPtr {
      if (fused) return std::make_shared<Adagrad>(groups, options);
      return std::make_shared<OwnAdagrad>(groups, options);
    });
    twins.engine.set_optimizer_state({"0.bias"}, {{"sum", at::scalar_tensor(2)}});
    twins.plain_entry<torch::optim::AdagradParamState>(twins.plain->layers[0]->bias).sum().fill_(2);
    twins.expect_alike();
    twins.engine.reset_optimizer_state({"*"});
    twins.reference.optimizer = std::make_shared<Adagrad>(one_group(*twins.plain), options);
    twins.expect_alike();
  }
}

TEST(TheEnginesCalls, RefuseWhatDoesNotFitBeforeAnythingChanges) {
  for (const auto& keeper : keepers()) {
    SCOPED_TRACE(keeper.first);
    Twins twins({.stage = 1}, keeper.second);
    twins.expect_alike();
    const auto refused = [&](const std::string& key, const at::Tensor& value) {
      return refusal<Error>([&] { twins.engine.set_optimizer_state({"*"}, {{key, value}}); });
    };
    EXPECT_THAT(refused("exp_avg", at::ones({5, 7})), HasSubstr("shape"));
    EXPECT_THAT(refused("momentum", at::ones({})), HasSubstr("has no \"momentum\""));
    EXPECT_THAT(refused("step", at::scalar_tensor(-1)), HasSubstr("count"));
    EXPECT_THAT(refused("step", at::scalar_tensor(0.5)), HasSubstr("count"));
    EXPECT_THAT(refused("exp_avg", {}), HasSubstr("no real, dense values"));
    EXPECT_THAT(refusal([&] {
                  twins.engine.reset_optimizer_state({"0", "9"});
                }),
                HasSubstr("fits no parameter"));
    if (world_size() > 1) {
      EXPECT_THAT(
          refusal<PeerError>([&] { twins.engine.reset_optimizer_state({c10::str(rank())}); }),
          HasSubstr("the state of 1"));
    }
    twins.expect_alike();
  }
}

}  // namespace
}  // namespace tessera::testing
