#include <cstdlib>

#include "engine/monitor/trial.h"
#include "tests/models/tiny.h"

namespace tessera::testing {
namespace {

/// Updates on a global batch of two sequences for each rank.
void train_language(Engine& engine, LanguageModel& model, int steps) {
  const auto loss = [&](const at::Tensor& x, const at::Tensor& y) { return model.loss(x, y); };
  for (int step = 0; step < steps; ++step) {
    const auto own = [&](int seed) {
      return some_tokens(2 * world_size(), 9, seed).chunk(world_size())[rank()];
    };
    engine.backward(engine.forward(loss, own(step), own(step + 1)));
    engine.step();
  }
}

StateDict weights_in(const std::filesystem::path& folder) {
  return from_pretrained(folder, {.deferred = false})->named_parameters();
}

TEST(APretrainedModel, TrainsAsPlainLibTorchDoesAndExportsItsWeights) {
  for (const char* base : {kTinyLlama, kTinyGpt2}) {
    const TinyFolder tiny(base);
    const auto reference = tiny.plain();
    torch::optim::SGD sgd(reference->parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      sgd.zero_grad();
      const int64_t batch = 2 * world_size();
      reference->loss(some_tokens(batch, 9, step), some_tokens(batch, 9, step + 1)).backward();
      sgd.step();
    }
    for_each_stage_and_offload([&](const Mode& mode) {
      PretrainedOptions options;
      if (mode.offload == Offload::none) options.recompute.emplace();
      const auto model = from_pretrained(tiny.path(), options);
      Engine engine = mode.engine(
          model, {}, {.optimizer = std::make_shared<torch::optim::SGD>(model->parameters(), 0.1)});
      EXPECT_TRUE(identical(engine.state_dict(), tiny.weights));
      train_language(engine, *model, 3);
      EXPECT_TRUE(same_weights(engine.state_dict(), *reference));
      const auto output = TemporaryFolder::shared();
      save_pretrained(engine, output.path());
      EXPECT_TRUE(identical(weights_in(output.path()), engine.state_dict()));
    });
  }
}

TEST(APretrainedModel, HasNoValuesBeforeTheEngineAndOutlivesItsFolder) {
  std::optional<TinyFolder> tiny(kTinyLlama);
  std::ofstream(tiny->path() / "tokenizer.json") << "vocabulary";
  const StateDict weights = tiny->weights;
  const auto model = build_deferred([&] { return from_pretrained(tiny->path()); });
  tiny.reset();
  for (const at::Tensor& weight : model->parameters()) {
    EXPECT_THAT(refusal<c10::Error>([&] { weight.sum(); }), HasSubstr("deferred to false"));
  }
  Engine engine = Mode{.stage = 3}.engine(model);
  const auto output = TemporaryFolder::shared();
  save_pretrained(engine, output.path() / "new/model");
  EXPECT_TRUE(identical(weights_in(output.path() / "new/model"), weights));
  std::string word;
  std::ifstream(output.path() / "new/model/tokenizer.json") >> word;
  EXPECT_EQ(word, "vocabulary");
}

TEST(APretrainedModel, LoadsSixteenBitsWithoutAPrefixAndWithOldBuffers) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    const TinyFolder tiny(kTinyGpt2);
    StateDict stored;
    StateDict rounded;
    stored.insert("h.0.attn.bias", torch::ones({1, 1, 16, 16}, at::kBool));
    for (const auto& item : tiny.weights) {
      stored.insert(item.key().substr(item.key().find('.') + 1), item->to(dtype));
      rounded.insert(item.key(), item->to(dtype).to(at::kFloat));
    }
    tiny.write(stored);
    EXPECT_TRUE(identical(weights_in(tiny.path()), rounded));
    EXPECT_TRUE(identical(Mode().engine(from_pretrained(tiny.path())).state_dict(), rounded));
  }
}

TEST(APretrainedModel, TrainsInMixedPrecisionAndExportsInThatDtype) {
  const TinyFolder tiny(kTinyLlama);
  const at::Tensor tokens = some_tokens(2, 9);
  const auto expect_close = [&](Engine& engine, LanguageModel& model) {
    // bf16 has 8 bits, and the loss is about 3.
    EXPECT_TRUE(near(engine.forward([&] { return model.loss(tokens, tokens); }),
                     tiny.plain()->loss(tokens, tokens), 0.03));
    train_language(engine, model, 1);
    EXPECT_TRUE(engine.was_step_applied());
  };
  const auto cast = from_pretrained(tiny.path(), {.lora = LoraOptions{}});
  Engine autocast =
      Mode().engine(cast, {"torch_autocast.enabled=true", "torch_autocast.dtype=bfloat16"});
  expect_close(autocast, *cast);

  const auto model = from_pretrained(tiny.path());
  Engine engine = Mode{.stage = 3, .dtype = at::kBFloat16}.engine(model);
  expect_close(engine, *model);
  const auto output = TemporaryFolder::shared();
  save_pretrained(engine, output.path());
  const files::SafetensorsReader file(output.path() / "model.safetensors");
  EXPECT_EQ(file.tensors().front().dtype, "BF16");
  EXPECT_EQ(file.metadata().at("format"), "pt");
  EXPECT_EQ(Config::from_file(output.path() / "config.json").get("dtype", ""), "bfloat16");
}

TEST(Adapters, TrainAloneAndAreMergedIntoTheExport) {
  const at::Tensor tokens = some_tokens(2, 9);
  for (const char* base : {kTinyLlama, kTinyGpt2}) {
    const TinyFolder tiny(base);
    for_each({.stages = {0, 3}}, [&](const Mode& mode) {
      const auto model = from_pretrained(tiny.path(), {.recompute = CheckpointOptions{},
                                                       .lora = LoraOptions{.rank = 2, .alpha = 3}});
      Engine engine = mode.engine(model, {"optimizer.params.lr=0.05"});
      const auto logits = [&] {
        const torch::NoGradGuard no_grad;
        return engine.forward([&] { return model->forward(tokens); });
      };
      const at::Tensor before = logits();
      EXPECT_TRUE(near(before, tiny.plain()->forward(tokens)));
      train_language(engine, *model, 3);
      EXPECT_FALSE(near(logits(), before, 1e-2));
      EXPECT_TRUE(same_weights(engine.state_dict(), *tiny.plain(), 0));
      const auto output = TemporaryFolder::shared();
      save_pretrained(engine, output.path());
      EXPECT_TRUE(
          near(from_pretrained(output.path(), {.deferred = false})->forward(tokens), logits()));
    });
  }
}

TEST(Adapters, KeepWhatTheyLearnedAtASmallRateInTheExportOfASixteenBitRun) {
  const TinyFolder tiny(kTinyLlama);
  const auto model = from_pretrained(tiny.path(), {.lora = LoraOptions{.rank = 2, .alpha = 4}});
  Engine engine = Mode{.dtype = at::kBFloat16}.engine(model, {"optimizer.params.lr=2e-5"});
  train_language(engine, *model, 5);
  const StateDict trained = engine.state_dict();
  const std::string layer = "model.layers.0.mlp.up_proj.";
  const at::Tensor learned = 2 * trained[layer + "lora_B"].mm(trained[layer + "lora_A"]);
  const auto share_lost = [&](const SavePretrainedOptions& options) {
    const auto output = TemporaryFolder::shared();
    save_pretrained(engine, output.path(), options);
    const at::Tensor kept = weights_in(output.path())[layer + "weight"] - trained[layer + "weight"];
    return ((kept - learned).norm() / learned.norm()).item<double>();
  };
  EXPECT_LT(share_lost({}), 0.01);
  EXPECT_GT(share_lost({.dtype = at::kBFloat16}), 0.5);
}

TEST(AnExport, OfAFullSixteenBitRunIsTheVeryModelThatTheRunComputedWith) {
  const TinyFolder tiny(kTinyLlama);
  const Mode mode{.stage = 2, .dtype = at::kBFloat16};
  const auto model = from_pretrained(tiny.path());
  Engine engine = mode.engine(model, {"optimizer.params.lr=2e-5"});
  train_language(engine, *model, 5);
  const auto output = TemporaryFolder::shared();
  save_pretrained(engine, output.path());
  const StateDict exported = weights_in(output.path());
  int changed = 0;
  for (const auto& item : model->named_parameters()) {
    EXPECT_TRUE(exported[item.key()].equal(item->to(at::kFloat))) << item.key();
    changed += item->equal(tiny.weights[item.key()].to(at::kBFloat16)) ? 0 : 1;
  }
  EXPECT_GT(changed, 0);
}

TEST(AnExport, IsAsPrivateAsTheFilesThatItComesFrom) {
  namespace fs = std::filesystem;
  constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  const TinyFolder tiny(kTinyLlama);
  std::ofstream(tiny.path() / "tokenizer.json") << "vocabulary";
  const auto names = {"model.safetensors", "config.json", "tokenizer.json"};
  for (const char* name : names) fs::permissions(tiny.path() / name, kPrivate);
  Engine engine = Mode().engine(from_pretrained(tiny.path()));
  const auto output = TemporaryFolder::shared();
  save_pretrained(engine, output.path());
  for (const char* name : names) {
    EXPECT_EQ(fs::status(output.path() / name).permissions(), kPrivate) << name;
  }
}

/// Each loads the folder's weights into a model of its config, and returns what that then holds.
std::vector<std::function<StateDict()>> ways_to_load(const TinyFolder& tiny) {
  return {[&] { return weights_in(tiny.path()); },
          [&] {
            return Mode{.stage = 3}
                .engine(from_model_config(tiny.config), {}, {.weights = tiny.path()})
                .state_dict();
          },
          [&] {
            Engine engine = Mode().engine(from_model_config(tiny.config));
            engine.load_weights(tiny.path());
            return engine.state_dict();
          }};
}

TEST(ATiedHead, MayBeStoredAsAnEqualCopyAndNotAsAnotherTensor) {
  for (const char* base : {kTinyLlama, kTinyGpt2}) {
    TinyFolder tiny(base, {"tie_word_embeddings=true"});
    at::Tensor& embedding = tiny.weights.front().value();
    embedding = embedding.to(at::kHalf).to(at::kBFloat16).to(at::kFloat);
    embedding[0][0] = 0x1p-20;  // fp16 holds it without a leading 1.
    for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}) {
      StateDict stored = tiny.weights;
      const at::Tensor head = stored.insert("lm_head.weight", embedding.to(dtype).clone());
      tiny.write(stored);
      for (const auto& load : ways_to_load(tiny)) EXPECT_TRUE(identical(load(), tiny.weights));
      head[-1][-1].neg_();
      tiny.write(stored);
      for (const auto& load : ways_to_load(tiny)) {
        EXPECT_THAT(refusal<Error>(load), HasSubstr("differ"));
      }
    }
  }
}

TEST(APretrainedModel, RefusesIntegersThatWouldNeedTheirScale) {
  const TinyFolder tiny(kTinyLlama, {"tie_word_embeddings=true"});
  for (const char* name : {"model.norm.weight", "lm_head.weight"}) {
    StateDict stored = tiny.weights;
    stored.insert("lm_head.weight", stored.front().value());
    stored[name] = (stored[name] * 50).to(at::kChar);
    tiny.write(stored);
    EXPECT_THAT(refusal([&] { from_pretrained(tiny.path()); }),
                AllOf(HasSubstr(name), HasSubstr("as I8; use the model's unquantized")));
  }
}

TEST(Adapters, GoOnTheLayersThatAreNamed) {
  const auto trained = [](const LoraOptions& lora) {
    std::vector<std::string> names;
    const auto model =
        from_model_config(Config::from_string(kTinyGpt2).set("n_layer", 1), {.lora = lora});
    for (const auto& item : model->named_parameters()) {
      if (item->requires_grad()) names.push_back(item.key());
    }
    return names;
  };
  EXPECT_EQ(trained({}).size(), 8);
  EXPECT_THAT(
      trained({.targets = {"attn.c_proj"}}),
      ElementsAre("transformer.h.0.attn.c_proj.lora_A", "transformer.h.0.attn.c_proj.lora_B"));
  EXPECT_THAT(refusal([&] { trained({.targets = {"proj"}}); }), HasSubstr("c_attn, c_fc, c_proj"));
  EXPECT_THAT(refusal([&] { trained({.rank = 0}); }), HasSubstr("the rank must be"));
}

TEST(AnExport, IsNotWrittenInATuningTrial) {
  const TinyFolder tiny(kTinyLlama);
  Engine engine = Mode().engine(from_pretrained(tiny.path()));
  const auto output = TemporaryFolder::shared();
  setenv(kTrialVariable, output.path().c_str(), 1);
  EXPECT_NO_THROW(save_pretrained(engine, output.path() / "model"));
  unsetenv(kTrialVariable);
  EXPECT_TRUE(std::filesystem::is_empty(output.path()));
}

TEST(AnExport, RemovesTheTokenizerFilesOfAnEarlierModel) {
  const TinyFolder tiny(kTinyLlama);
  std::ofstream(tiny.path() / "tokenizer.json") << "vocabulary";
  Engine engine = Mode().engine(from_pretrained(tiny.path()));
  const auto output = TemporaryFolder::shared();
  if (rank() == 0) {
    std::ofstream(output.path() / "chat_template.jinja") << "earlier";
    std::ofstream(output.path() / "notes.txt") << "mine";
  }
  save_pretrained(engine, output.path());
  EXPECT_FALSE(std::filesystem::exists(output.path() / "chat_template.jinja"));
  EXPECT_TRUE(std::filesystem::exists(output.path() / "tokenizer.json"));
  EXPECT_TRUE(std::filesystem::exists(output.path() / "notes.txt"));
}

TEST(AnExport, ThatFailsSaysWhyOnEveryRankAndLosesNothing) {
  const TinyFolder tiny(kTinyLlama);
  const auto model = from_pretrained(tiny.path());
  Engine engine = Mode{.stage = 3}.engine(model);
  const auto output = TemporaryFolder::shared();
  save_pretrained(engine, output.path());
  engine.set_parameter("model.norm.weight", torch::full({12}, 1e6));
  const auto refused = [&](const std::filesystem::path& folder, at::ScalarType dtype) {
    return refusal<Error>([&] { save_pretrained(engine, folder, {.dtype = dtype}); });
  };
  EXPECT_THAT(refused(tiny.path() / ".", at::kFloat), HasSubstr("export to another folder"));
  EXPECT_THAT(refused(tiny.path() / "config.json/x", at::kFloat), HasSubstr("cannot be created"));
  EXPECT_THAT(refused(output.path(), at::kHalf), HasSubstr("past the range of fp16"));
  EXPECT_THAT(refused(output.path(), at::kLong), HasSubstr("choose Float"));
  EXPECT_TRUE(identical(weights_in(tiny.path()), tiny.weights));
  EXPECT_TRUE(identical(weights_in(output.path()), tiny.weights));
  EXPECT_EQ(Config::from_file(output.path() / "config.json").get("dtype", ""), "float32");
  train_language(engine, *model, 1);
  EXPECT_TRUE(engine.was_step_applied());

  Engine other = Mode().engine(torch::nn::Linear(2, 2));
  EXPECT_THAT(refusal([&] { save_pretrained(other, output.path()); }),
              HasSubstr("save_16bit_model"));
}

}  // namespace
}  // namespace tessera::testing
