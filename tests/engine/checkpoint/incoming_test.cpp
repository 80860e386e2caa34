// What a model takes from a file, on each route by which weights come in.

#include <cstdlib>

#include "engine/files/safetensors.h"
#include "engine/files/tensors.h"
#include "engine/model/tied_names.h"
#include "tests/engine/checkpoint/folders.h"

namespace tessera::testing {
namespace {

using Tensors = std::vector<std::pair<std::string, at::Tensor>>;
using Build = std::function<ModulePtr()>;

/// A tensor that is given twice is tied.
struct Holder : torch::nn::Module {
  explicit Holder(const Tensors& weights, const Tensors& its_buffers = {}) {
    for (const auto& [name, tensor] : weights) {
      register_parameter(name, tensor, tensor.is_floating_point());
    }
    for (const auto& [name, tensor] : its_buffers) register_buffer(name, tensor);
  }
  at::Tensor buffer(const std::string& name) const { return named_buffers()[name]; }
};

std::shared_ptr<Holder> with_buffer(const at::Tensor& tensor) {
  return std::make_shared<Holder>(Tensors{{"w", at::ones({3})}}, Tensors{{"b", tensor}});
}

class IncomingWeights : public ::testing::Test {
 protected:
  void write(const Tensors& tensors) const {
    on_rank_0([&] {
      std::vector<files::TensorInfo> infos;
      for (const auto& [name, tensor] : tensors) {
        infos.push_back({name, files::name_of(tensor.scalar_type(), name), tensor.sizes().vec()});
      }
      files::SafetensorsWriter writer(file, infos);
      for (const auto& each : tensors) writer.append(files::bytes_of(each.second));
      writer.finish();
    });
  }
  /// An engine for a fresh model on each route that takes `file`.
  std::vector<std::function<Engine()>> routes(const Build& build) const {
    return {[=, this] { return mode.engine(build(), {}, {.weights = file}); },
            [=, this] { return mode.engine(build_deferred(build), {}, {.weights = file}); },
            [=, this] {
              Engine engine = mode.engine(build());
              engine.load_weights(file);
              return engine;
            }};
  }
  void expect_refused(const Build& build, const std::string& cause) const {
    for (const auto& route : routes(build)) EXPECT_THAT(refusal<Error>(route), HasSubstr(cause));
  }
  void expect_loaded(const Build& build, const std::string& name, const at::Tensor& value) const {
    for (const auto& route : routes(build)) {
      const at::Tensor loaded = route().state_dict()[name];
      EXPECT_TRUE(loaded.dtype() == value.dtype() && loaded.equal(value)) << loaded;
    }
  }

  const Mode mode{.stage = 3};
  TemporaryFolder folder = TemporaryFolder::shared();
  const fs::path file = folder.path() / "weights.safetensors";
  const fs::path root = folder.path() / "checkpoints";
};

TEST_F(IncomingWeights, ForATiedWeightMustBeEqual) {
  static constexpr int64_t kNumel = 70'000;  // Enough to be deferred.
  struct TiedOnce : Holder, TiedNames {
    TiedOnce() : Holder({{"embed", at::zeros({kNumel})}}) {}
    std::map<std::string, std::string> second_names() const override { return {{"embed", "head"}}; }
  };
  const Build once = [] { return ModulePtr(std::make_shared<TiedOnce>()); };
  const Build twice = [] {
    const at::Tensor both = at::zeros({kNumel});
    return ModulePtr(std::make_shared<Holder>(Tensors{{"embed", both}, {"head", both}}));
  };
  const at::Tensor ones = at::ones({kNumel});
  const at::Tensor other = ones.clone();
  other[kNumel - 1] = 2;
  for (const Build& build : {once, twice}) {
    write({{"embed", ones}, {"head", ones.to(at::kBFloat16)}});
    expect_loaded(build, "embed", ones);
    write({{"head", other}});
    expect_loaded(build, "embed", other);
    write({{"embed", ones}, {"head", other}});
    expect_refused(build, R"(different values for "embed" and "head")");
    Engine engine = mode.engine(build());
    EXPECT_THAT(engine.load_weights(file, {.strict = false}).unexpected, ElementsAre("head"));
    EXPECT_TRUE(engine.get_parameter("embed").equal(ones));
  }
  mode.engine(std::make_shared<Holder>(Tensors{{"embed", ones.clone()}, {"head", other.clone()}}))
      .save_checkpoint(root);
  Engine tied = mode.engine(twice());
  EXPECT_THAT(refusal<FileError>([&] { tied.load_checkpoint(root); }), HasSubstr("untie them"));
  EXPECT_FALSE(tied.get_parameter("embed").any().item<bool>());
}

TEST_F(IncomingWeights, ThatAreQuantisedNeverLoseTheirScale) {
  const Build floats = [] { return ModulePtr(with_buffer(at::zeros({2}))); };
  const at::Tensor codes = at::full({3}, 100.0);
  const at::Tensor mask = at::arange(2).to(at::kByte);
  for (const at::ScalarType dtype : {at::kChar, at::kByte, at::kInt, at::kFloat8_e4m3fn}) {
    write({{"w", codes.to(dtype)}, {"b", mask}});
    expect_refused(floats, "scale");
  }
  EXPECT_THAT(
      refusal<FileError>([&] { mode.engine(floats()).load_weights(file, {.strict = false}); }),
      HasSubstr("scale"));
  write({{"w", codes}, {"b", at::full({2}, 100, at::kChar)}});
  expect_refused(floats, R"("b" as I8)");
  write({{"w", codes}, {"b", mask}});
  expect_loaded(floats, "b", mask.to(at::kFloat));

  const Build integers = [] { return ModulePtr(with_buffer(at::zeros({2}, at::kChar))); };
  write({{"w", codes}, {"b", at::full({2}, 0.5)}});
  expect_refused(integers, "cannot hold");
  write({{"w", codes}, {"b", at::full({2}, 7.0)}});
  expect_loaded(integers, "b", at::full({2}, 7, at::kChar));

  mode.engine(std::make_shared<Holder>(Tensors{{"w", codes.to(at::kChar)}, {"b", at::ones({2})}}))
      .save_checkpoint(root);
  EXPECT_THAT(refusal<FileError>([&] { mode.engine(floats()).load_checkpoint(root); }),
              HasSubstr(R"("w" as I8)"));
}

TEST_F(IncomingWeights, GiveABufferTheShapeAndDtypeThatTheSavedRunGaveIt) {
  const auto grown = [](int its_rank) { return at::arange(16 + its_rank) + (int64_t{1} << 40); };
  for (const int64_t size : {0, 4}) {
    const Build build = [size] { return ModulePtr(with_buffer(at::zeros({size}))); };
    const auto model = with_buffer(at::zeros({size}));
    Engine engine = mode.engine(model);
    const fs::path before = engine.save_checkpoint(root / c10::str(size), {.tag = "before"});
    model->buffer("b").set_data(grown(rank()));
    const fs::path after = engine.save_checkpoint(root / c10::str(size));
    EXPECT_TRUE(engine.state_dict()["b"].equal(grown(0)));

    // A run that has resumed must pass the change on.
    for (int life = 0; life < 2; ++life) {
      const auto fresh = with_buffer(at::zeros({size}));
      Engine resumed = mode.engine(fresh);
      resumed.load_checkpoint(after);
      resumed.save_checkpoint(after.parent_path());
      EXPECT_EQ(fresh->buffer("b").scalar_type(), at::kLong);
      EXPECT_TRUE(fresh->buffer("b").equal(grown(rank())));
    }
    on_rank_0([&] { export_weights(after, file); });
    expect_loaded(build, "b", grown(0));
    engine.save_16bit_model(file);
    expect_loaded(build, "b", grown(0));

    engine.load_checkpoint(before);
    EXPECT_EQ(model->buffer("b").scalar_type(), at::kFloat);
    EXPECT_TRUE(model->buffer("b").equal(at::zeros({size})));
  }
}

TEST_F(IncomingWeights, FillAnEmptyBufferButNotOneThatWasBuiltInAnotherShape) {
  write({{"w", at::ones({3})}, {"b", at::arange(16)}});
  expect_loaded([] { return ModulePtr(with_buffer(at::zeros({0}))); }, "b", at::arange(16));
  mode.engine(with_buffer(at::zeros({16}))).save_checkpoint(root);
  EXPECT_THAT(
      refusal<FileError>([&] { mode.engine(with_buffer(at::zeros({4}))).load_checkpoint(root); }),
      HasSubstr("in the shape [16] and the model in [4]"));
}

TEST_F(IncomingWeights, HoldABufferThatWasRegisteredOnItsFirstUse) {
  const auto bare = [] { return std::make_shared<Holder>(Tensors{{"w", at::ones({3})}}); };
  const auto model = bare();
  Engine engine = mode.engine(model);
  const at::Tensor late = model->register_buffer("b", at::full({5}, 1.0 + rank()));
  engine.save_checkpoint(root);
  const at::Tensor saved = late.clone();
  late.zero_();
  engine.load_checkpoint(root);
  EXPECT_TRUE(late.equal(saved));
  const auto prepared = with_buffer(at::zeros({0}));
  mode.engine(prepared).load_checkpoint(root);
  EXPECT_TRUE(prepared->buffer("b").equal(saved));
  Engine lacking = mode.engine(bare());
  EXPECT_THAT(refusal<FileError>([&] { lacking.load_checkpoint(root); }),
              AllOf(HasSubstr("buffer 'b'"), HasSubstr("register it before loading")));
  EXPECT_THAT(lacking.load_checkpoint(root, {.load_module_strict = false})->unexpected,
              ElementsAre("b"));
  lacking.load_weights(root);
}

TEST_F(IncomingWeights, HoldABufferThatHasTakenThePlaceOfAnother) {
  const auto table = [](const at::Tensor& values) {
    return std::make_shared<Holder>(Tensors{}, Tensors{{"b", values}});
  };
  const Build build = [&] {
    const auto net = with_buffer(at::zeros({1}));
    net->register_module("table", table(at::zeros({2})));
    return ModulePtr(net);
  };
  const ModulePtr model = build();
  Engine engine = mode.engine(model);
  model->replace_module("table", table(at::ones({3})));
  EXPECT_TRUE(engine.state_dict()["table.b"].equal(at::ones({3})));
  engine.save_16bit_model(file);
  expect_loaded(build, "table.b", at::ones({3}));
  engine.save_checkpoint(root);
  Engine resumed = mode.engine(build());
  resumed.load_checkpoint(root);
  EXPECT_TRUE(resumed.module()->named_buffers()["table.b"].equal(at::ones({3})));
}

TEST_F(IncomingWeights, FromDeepSpeedAreNamedAsSuchOnEveryRouteAndStay) {
  const fs::path states = root / "global_step0/mp_rank_00_model_states.pt";
  rewrite(states, "PK\x03\x04 and the rest of a zip archive");
  Engine engine = mode.engine(with_buffer(at::zeros({2})));
  const auto expect_named = [](const std::function<void()>& action) {
    EXPECT_THAT(refusal<Error>(action), HasSubstr("holds a DeepSpeed checkpoint"));
  };
  for (const char* latest : {"", "gone", "global_step0"}) {
    if (*latest != '\0') rewrite(root / "latest", latest);
    for (const fs::path& path : {root, states.parent_path(), states}) {
      expect_named([&] { engine.load_checkpoint(path); });
      expect_named([&] { engine.load_weights(path); });
      expect_named([&] { export_weights(path, file); });
      expect_named([&] { mode.engine(with_buffer(at::zeros({2})), {}, {.weights = path}); });
    }
  }
  expect_named([&] { engine.load_checkpoint(root, {.tag = "global_step0"}); });
  expect_named([&] { engine.save_checkpoint(root, {.tag = "global_step0"}); });
  EXPECT_EQ(engine.save_checkpoint(root), root / "global_step0.2");
}

// It needs a Python that has deepspeed and safetensors.
TEST_F(IncomingWeights, FromDeepSpeedLoadWholeByTheManualsScript) {
  const char* python = std::getenv("TESSERA_DEEPSPEED_PYTHON");
  SKIP_UNLESS(python != nullptr);
  on_rank_0([&] {
    setenv("TESSERA_SCRIPT", TESSERA_FIXTURES "/../from_deepspeed.py", 1);
    setenv("TESSERA_OUTPUT", folder.path().c_str(), 1);
    EXPECT_EQ(std::system(R"("$TESSERA_DEEPSPEED_PYTHON" "$TESSERA_SCRIPT" "$TESSERA_OUTPUT")"), 0);
  });
  const auto build = [] {
    auto net = std::make_shared<torch::nn::Module>();
    const auto embed = net->register_module("embed", torch::nn::Embedding(11, 5));
    for (const char* name : {"frozen", "mix"}) net->register_module(name, torch::nn::Linear(5, 5));
    net->register_module("head", std::make_shared<Holder>(Tensors{{"weight", embed->weight}}));
    net->register_buffer("seen", at::zeros({}, at::kLong));
    return net;
  };
  for (const int stage : {0, 1, 2, 3}) {
    for (const char* precision : {"fp32", "bf16"}) {
      const std::string name = folder.path() / c10::str("stage", stage, "-", precision);
      Engine engine = mode.engine(build());
      EXPECT_THAT(refusal<FileError>([&] { engine.load_checkpoint(name); }),
                  HasSubstr("DeepSpeed checkpoint"));
      engine.load_weights(name + ".safetensors");
      const StateDict loaded = engine.state_dict();
      const files::SafetensorsReader expected(name + ".expected");
      EXPECT_EQ(loaded.size(), expected.tensors().size());
      for (const files::TensorInfo& info : expected.tensors()) {
        const at::Tensor values = at::empty(info.shape, *files::dtype_named(info.dtype));
        expected.read(info, 0, files::bytes_of(values));
        EXPECT_TRUE(loaded[info.name].equal(values)) << name << ' ' << info.name;
      }
    }
  }
}

}  // namespace
}  // namespace tessera::testing
