#include "tests/exported/support.h"
#include "tests/modules/counted_memory.h"

namespace tessera::testing {
namespace {

using ::testing::UnorderedElementsAre;

TEST(AnExportedModel, HasPythonsNamesTiesAndKinds) {
  const auto model = load_small("language.pt2");
  EXPECT_EQ(model->name(), "Language");
  EXPECT_FALSE(model->named_parameters()["gain"].requires_grad());
  EXPECT_THAT(model->named_buffers().keys(), ElementsAre("rates"));
  Engine engine = Mode{.stage = 3}.engine(
      model, {"tessera.param_groups=[{kinds: ['norm'], lr: 0}, {kinds: ['embedding'], lr: 0}]"});
  const StateDict before = engine.state_dict();
  engine.backward(engine.forward([&] { return model->forward({some_tokens()})[0].sin().mean(); }));
  engine.step();
  std::vector<std::string> changed;
  for (const auto& item : engine.state_dict()) {
    if (!item->equal(before[item.key()])) changed.push_back(item.key());
  }
  EXPECT_THAT(changed, UnorderedElementsAre("blocks.0.qkv.weight", "blocks.1.qkv.weight"));
  engine.set_parameter("head.weight", at::ones({256, 16}));
  EXPECT_TRUE(near(engine.get_parameter("embedding.weight"), at::ones({256, 16}), 0));
}

TEST(AnExportedModel, ResumesAndIsExportedWithoutItsNonPersistentBuffers) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = load_small("language.pt2");
  Engine engine = Mode{.stage = 3}.engine(model);
  engine.backward(engine.forward([&] { return model->forward({some_tokens()})[0].sin().mean(); }));
  engine.step();
  const StateDict trained = engine.state_dict();
  EXPECT_FALSE(trained.contains("rates"));
  const auto file = folder.path() / c10::str(rank(), ".safetensors");
  export_weights(engine.save_checkpoint(folder.path() / "saved"), file);
  EXPECT_THAT(read_tensors(file).keys(), ::testing::UnorderedElementsAreArray(trained.keys()));

  Engine resumed = Mode{.stage = 1}.engine(load_small("language.pt2"));
  resumed.load_checkpoint(folder.path() / "saved");
  EXPECT_TRUE(identical(resumed.state_dict(), trained));
  Engine loaded = Mode().engine(load_small("language.pt2"));
  loaded.load_weights(folder.path() / "0.safetensors");
  EXPECT_TRUE(identical(loaded.state_dict(), trained));
}

TEST(AnExportedModel, FlattensItsInputsAndOutputs) {
  const at::Tensor changed = at::zeros({2});
  const std::vector<at::Tensor> outputs =
      load_small("nested.pt2")->forward({at::ones({2}), at::arange(4.0), changed});
  ASSERT_EQ(outputs.size(), 4);
  EXPECT_TRUE(near(outputs[0], torch::tensor({1.0, 2.0}), 0));
  EXPECT_FALSE(outputs[1].defined());
  EXPECT_TRUE(near(changed, at::ones({2}), 0));
  EXPECT_EQ(outputs[3].item<int64_t>(), 4);
}

TEST(AnExportedModel, NamesTheInputThatIsWrong) {
  const auto refused = [](const char* name, const std::vector<at::Tensor>& inputs) {
    return refusal([&] { load_small(name)->forward(inputs); });
  };
  const auto of_tokens = [&](at::IntArrayRef sizes, at::ScalarType dtype = at::kLong) {
    return refused("language.pt2", {at::zeros(sizes, dtype)});
  };
  EXPECT_THAT(of_tokens({2, 9}, at::kFloat), HasSubstr("('tokens') is Float, and must be Long"));
  EXPECT_THAT(of_tokens({9}), HasSubstr("must have 2 dimensions"));
  EXPECT_THAT(of_tokens({2, 65}), HasSubstr("dimension 1 must be at most 64"));
  EXPECT_THAT(of_tokens({2, 3}), HasSubstr("dimension 1 must be at least 4"));
  EXPECT_THAT(refused("language.pt2", {}), HasSubstr("takes 1 tensors, and got 0"));
  EXPECT_THAT(refused("language.pt2", {at::Tensor()}), HasSubstr("must be a dense tensor"));
  EXPECT_THAT(refused("nested.pt2", {at::ones({2}), at::ones({6}), at::ones({2})}),
              HasSubstr("must be 4 to fit the rest"));
  EXPECT_THAT(refused("convolutional.pt2", {at::ones({2, 3, 8}), at::ones({2, 1})}),
              HasSubstr("('signal') has the shape [2, 3, 8], and its dimension 1 must be 2"));
  EXPECT_THAT(refused("scripted.pt", {at::ones({2})}), HasSubstr("got 1 tensors for forward("));
}

TEST(AnExportedModel, IsRefusedInAModeThatItCannotRun) {
  const auto refused = [](const char* name, bool training) {
    const auto model = load_small(name);
    model->train(!training);
    EXPECT_NO_THROW(model->forward(some_signals())) << name;
    model->train(training);
    return refusal([&] { model->forward(some_signals()); });
  };
  for (const char* name : {"frozen_mode.pt2", "traced_evaluation.pt"}) {
    EXPECT_THAT(refused(name, true), HasSubstr("in evaluation mode, in which 'body.1' runs"));
  }
  EXPECT_THAT(refused("traced_training.pt", false), HasSubstr("ExportedOptions::evaluation"));
  EXPECT_THAT(refused("branching.pt2", false), HasSubstr("changes 'calls'"));
  for (const auto& [name, cause] : {std::pair("DropPath.pt", "draws random numbers"),
                                    std::pair("Averaging.pt", "changes 'mean'")}) {
    const auto model = load_small(name);
    model->eval();
    EXPECT_THAT(refusal([&] { model->forward({at::ones({2})}); }), HasSubstr(cause));
  }

  const auto traced =
      load_small("traced_training.pt", {.evaluation = exported_file("traced_evaluation.pt")});
  const auto exported = load_small("convolutional.pt2");
  for (const auto& item : traced->named_buffers())
    item->copy_(exported->named_buffers()[item.key()]);
  for (const bool training : {true, false}) {
    std::vector<at::Tensor> losses;
    for (const auto& model : {traced, exported}) {
      model->train(training);
      torch::manual_seed(1);
      losses.push_back(model->forward(some_signals())[0]);
    }
    EXPECT_TRUE(near(losses[0], losses[1]));
  }
}

TEST(AnExportedModel, KeepsTheStatisticsOfAModuleInEvaluation) {
  for (const char* name : {"convolutional.pt2", "scripted.pt"}) {
    const std::string norm = std::string(name).ends_with(".pt") ? "front.1" : "body.1";
    const auto model = load_small(name);
    model->named_modules()[norm]->eval();
    const at::Tensor first = model->forward(some_signals())[0];
    EXPECT_FALSE(first.equal(model->forward(some_signals())[0])) << "the dropout goes on";
    EXPECT_TRUE(near(model->named_buffers()[norm + ".running_var"], at::ones({4}), 0));
    EXPECT_EQ(model->named_buffers()[norm + ".num_batches_tracked"].item<int64_t>(), 0);
  }
}

TEST(AnExportedModel, RunsIn16BitsOnlyWhereThatIsRight) {
  const auto logits = [](const char* name, const std::vector<std::string>& settings) {
    const auto model = load_small(name);
    Engine engine = Mode{.stage = 3}.engine(model, settings);
    at::Tensor result = engine.forward([&] { return model->forward({some_tokens()})[0]; });
    engine.backward(result.to(at::kFloat).sin().mean());
    EXPECT_EQ(engine.step(), StepResult::applied);
    return result;
  };
  const at::Tensor exact = logits("language.pt2", {});
  for (const at::Tensor& each :
       {logits("language_bf16.pt2", {"bf16.enabled=true"}),
        logits("language.pt2", {"torch_autocast={enabled: true, dtype: 'bfloat16'}"})}) {
    EXPECT_EQ(each.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(near(each, exact, 0.1));
  }
  EXPECT_THAT(refusal([&] { logits("language.pt2", {"bf16.enabled=true"}); }),
              HasSubstr("export the model in BFloat16, or use torch_autocast"));
  EXPECT_THAT(refusal([&] { logits("language_bf16.pt2", {}); }), HasSubstr("with bf16.enabled"));

  // This one names no dtype.
  const auto model = load_small("convolutional.pt2");
  Engine engine = Mode{.dtype = at::kBFloat16}.engine(model);
  engine.backward(engine.forward([&] { return model->forward(some_signals(at::kBFloat16))[0]; }));
  EXPECT_EQ(engine.step(), StepResult::applied);
  EXPECT_EQ(model->named_parameters()["body.1.weight"].scalar_type(), at::kFloat);
}

TEST(AnExportedModel, DoesNotTrainWithoutItsCustomBackward) {
  const std::vector inputs{at::ones({2})};
  const auto model = load_small("rounding.pt2");
  EXPECT_THAT(refusal([&] { model->forward(inputs); }), HasSubstr("StraightThrough.apply"));
  for (const char* name : {"rounding_strict.pt2", "reversing.pt2"}) {
    EXPECT_THAT(refusal([&] { load_small(name)->forward(inputs); }), HasSubstr("custom function"));
  }
  const at::Tensor loss =
      load_small("rounding.pt2", {.ignore_custom_backward = true})->forward(inputs)[0];
  const at::NoGradGuard no_grad;
  EXPECT_TRUE(near(model->forward(inputs)[0], loss, 0));
}

TEST(AnExportedModel, HoldsNoMoreThanItNeeds) {
  const at::Tensor x = at::ones({1000, 300});
  const auto activation = static_cast<int64_t>(x.nbytes());
  {
    const CountedMemory memory;
    const auto deferred = load_small("wide.pt2");
    EXPECT_LT(memory.peak(), 300 * 300);
    EXPECT_THROW(deferred->forward({x}), std::exception);
  }
  const auto kept = [&](const std::vector<std::string>& recompute) {
    const auto model = load_small("wide.pt2", {.recompute = recompute, .deferred = false});
    const CountedMemory memory;
    const at::Tensor loss = model->forward({x})[0];
    return std::pair(memory.live() / activation, memory.peak() / activation);
  };
  EXPECT_EQ(kept({}).first, 11);
  EXPECT_EQ(kept({"layers.?"}).first, 2);
  const at::NoGradGuard no_grad;
  EXPECT_EQ(kept({}).second, 2);
}

}  // namespace
}  // namespace tessera::testing
