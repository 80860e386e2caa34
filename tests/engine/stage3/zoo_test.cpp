#include "tests/engine/every_mode.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

namespace nn = torch::nn;

at::Tensor miss(const at::Tensor& output, const Batch& batch) {
  return (output - batch.normal(output.sizes(), 9)).square().mean();
}

struct Translator : Net {
  Translator() { register_module("transformer", transformer); }
  at::Tensor loss(const Batch& batch) override {
    return miss(transformer(batch.normal({5, 2, 8}), batch.normal({3, 2, 8}, 1)), batch);
  }
  nn::Transformer transformer{nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(12).dropout(0)};
};

struct Recurrent : Net {
  Recurrent() {
    register_module("lstm", lstm);
    register_module("gru", gru);
  }
  at::Tensor loss(const Batch& batch) override {
    return miss(std::get<0>(gru(std::get<0>(lstm(batch.normal({4, 2, 3}))))), batch);
  }
  nn::LSTM lstm{nn::LSTMOptions(3, 6).num_layers(2).bidirectional(true)};
  nn::GRU gru{12, 5};
};

// F27
struct Convolutional : Net {
  Convolutional() { register_module("layers", layers); }
  at::Tensor loss(const Batch& batch) override {
    return miss(layers->forward(batch.normal({3, 2, 6, 6})), batch);
  }
  nn::Sequential layers{nn::Conv2d(nn::Conv2dOptions(2, 6, 3).bias(false)),
                        nn::BatchNorm2d(6),
                        nn::GELU(),
                        nn::Flatten(),
                        nn::Linear(96, 5),
                        nn::Tanh(),
                        nn::Linear(5, 5)};
};

// F21 and F22: the head is the embedding's weight, used far from its module.
struct TiedLanguageModel : Net {
  TiedLanguageModel() {
    register_module("embed", embed);
    register_module("middle", middle);
    register_module("head", std::make_shared<nn::Module>())
        ->register_parameter("weight", embed->weight);
    register_module("uncalled", uncalled);
  }
  at::Tensor loss(const Batch& batch) override {
    const at::Tensor hidden = middle(embed(batch.tokens(31, {6}))).tanh() + uncalled->weight[2];
    return nn::functional::cross_entropy(at::linear(hidden, embed->weight),
                                         batch.tokens(31, {6}, 1));
  }
  nn::Embedding embed{31, 15};
  nn::Linear middle{15, 15}, uncalled{15, 15};
};

/// Each rank's two tokens go to experts of their own, and some get none.
struct Mixture : Net {
  Mixture() {
    register_module("router", router);
    register_module("experts", experts);
    for (int i = 0; i < 6; ++i) experts->push_back(nn::Linear(13, 13));
  }
  at::Tensor loss(const Batch& batch) override {
    const at::Tensor x = batch.normal({2, 13});
    const auto [share, choice] = router(x).softmax(1).max(1);
    std::vector<at::Tensor> outputs;
    outputs.reserve(2);
    for (int64_t token = 0; token < 2; ++token) {
      outputs.push_back(
          share[token] *
          experts[choice[token].item<int64_t>()]->as<nn::Linear>()->forward(x[token]));
    }
    return miss(at::stack(outputs), batch);
  }
  nn::Linear router{13, 6};
  nn::ModuleList experts;
};

// F23
struct Repeater : Mlp {
  Repeater() : Mlp({14, 14, 14, 14}) {}
  at::Tensor loss(const Batch& batch) override {
    at::Tensor x = layers[0](batch.normal({4, 14}));
    for (int64_t i = 0; i < 1 + 2 * batch.rank + batch.step % 2; ++i) {
      x = layers[2](layers[1](x).tanh());
    }
    return miss(x, batch);
  }
};

struct Penalised : Mlp {
  at::Tensor loss(const Batch& batch) override {
    const at::Tensor x = batch.normal({4, 7}).requires_grad_();
    const at::Tensor y = forward(x);
    const at::Tensor slope =
        torch::autograd::grad({y.sum()}, {x}, {}, true, /*create_graph=*/true)[0];
    return miss(y, batch) + (slope.norm(2, 1) - 1).square().mean();
  }
};

/// Limits that release each unit at once, the defaults, and limits that keep everything.
const std::vector<std::vector<std::string>> kLimits = {
    {"tessera.unit_size=1", "zero_optimization.stage3_max_live_parameters=0",
     "zero_optimization.stage3_param_persistence_threshold=0"},
    {},
    {"zero_optimization.stage3_max_live_parameters=1e9",
     "zero_optimization.stage3_prefetch_bucket_size=5e7"}};

template <class Model>
class Zoo : public ::testing::Test {};
using Animals = ::testing::Types<Translator, Recurrent, Convolutional, TiedLanguageModel, Mixture,
                                 Repeater, Penalised>;
TYPED_TEST_SUITE(Zoo, Animals, ::testing::internal::DefaultNameGenerator);

TYPED_TEST(Zoo, TrainsUnchangedUnderAnyLimits) {
  for_each({.stages = {3}, .offloads = {Offload::none, Offload::nvme}, .accumulations = {2}},
           [](const Mode& mode) {
             for (std::vector<std::string> settings : kLimits) {
               SCOPED_TRACE(c10::Join(" ", settings));
               // Some of these weights, such as the bias of attention's keys, have only noise for
               // gradients.
               settings.emplace_back("optimizer.params.eps=1e-4");
               const auto model = seeded<TypeParam>(rank());
               Engine engine = mode.engine(model, settings);
               const auto plain = seeded<TypeParam>(0);
               Reference reference(plain, 2,
                                   std::make_shared<torch::optim::AdamW>(
                                       plain->distinct_parameters(), gentle_adamw().eps(1e-4)));
               expect_parity(engine, *model, reference, 8);
             }
           });
}

template <class Model>
void expect_parity_of(const Mode& mode) {
  const auto model = seeded<Model>(rank());
  Engine engine = mode.engine(model);
  Reference reference(seeded<Model>(0));
  expect_parity(engine, *model, reference, 4);
}

// F21, F22 and F23
TEST(TiedAndRepeatedLayers, TrainInEveryMode) {
  for_every_mode(expect_parity_of<TiedLanguageModel>);
  for_every_mode(expect_parity_of<Repeater>);
}

// F22
TEST(ATiedWeight, IsStillOneAfterASaveAndALoad) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto first = seeded<TiedLanguageModel>(0);
  Engine saving = Mode{.stage = 3}.engine(first);
  train(saving, *first, 2);
  saving.save_checkpoint(folder.path());
  for_each({}, [&](const Mode& mode) {
    const auto model = seeded<TiedLanguageModel>(1);
    Engine engine = mode.engine(model);
    engine.load_checkpoint(folder.path());
    Reference reference(seeded<TiedLanguageModel>(0));
    reference.train(2);
    expect_parity(engine, *model, reference, 2);
    EXPECT_TRUE(model->named_parameters()["head.weight"].is_same(model->embed->weight));
  });
}

// F09
TEST(Recomputation, SumsBothRunsOfALayerAtEveryStage) {
  const auto build = [](bool recomputes) {
    auto model = seeded<Mlp>(0, std::vector<int64_t>{15, 15, 15});
    model->route = [recomputes](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      const auto layer = [&net](const at::Tensor& input) { return net.layers[0](input).tanh(); };
      const auto nested = [&net, layer](const at::Tensor& input) {
        return net.layers[1](checkpoint({.inputs_on_host = true}, layer, input));
      };
      return recomputes ? checkpoint(nested, checkpoint(layer, x)) : net.layers[1](layer(layer(x)));
    };
    return model;
  };
  for_every_mode([&](const Mode& mode) {
    const auto model = build(true);
    Engine engine = mode.engine(model, {"zero_optimization.stage3_max_live_parameters=0"});
    Reference reference(build(false));
    expect_parity(engine, *model, reference, 5);
  });
}

// F24
TEST(Evaluation, InAnotherOrderAndOfAnyLengthLeavesTrainingAlone) {
  const Modes modes{.stages = {3},
                    .offloads = {Offload::none, Offload::nvme},
                    .places = {Place::cpu, Place::early}};
  for_each(modes, [](const Mode& mode) {
    const std::vector<int64_t> widths(5, 14);
    const auto model = seeded<Mlp>(0, widths);
    int64_t gathered = 0;
    Engine engine = mode.engine(
        model, {}, {.on_weights = [&](const WeightEvent& event) { gathered = event.total_bytes; }});
    const auto plain = seeded<Mlp>(0, widths);
    Reference reference(plain);
    for (int step = 0; step < 4; ++step) {
      expect_parity(engine, *model, reference, 1);
      EXPECT_EQ(gathered, 0);
      const auto generate = [&](Mlp& net, at::Tensor x) {
        for (int i = 3 + step + rank(); i >= 0; --i) x = net.layers[i % 4](x).tanh();
        return x;
      };
      const c10::InferenceMode inference(step % 2 == 0);
      const at::NoGradGuard no_grad;
      const at::Tensor prompt = at::ones({1, 14});
      EXPECT_TRUE(near(engine.forward(generate, *model, prompt), generate(*plain, prompt)));
      // No prefetch is left, but only the two units' worth that may stay after their use.
      EXPECT_LE(gathered, 4 * 2 * 200);
    }
  });
}

template <class Norm>
struct Normalised : nn::Module {
  Normalised() {
    register_module("conv", conv);
    register_module("norm", norm);
  }
  at::Tensor loss(const at::Tensor& x) {
    return (norm(conv(x)).tanh() - x).square().sum() / x.size(0);
  }
  nn::Conv1d conv{nn::Conv1dOptions(5, 5, 1)};
  Norm norm{nn::BatchNormOptions(5)};
};

TEST(SyncBatchNorm, TakesTheWorldOfItsEngine) {
  const auto model = seeded<Normalised<SyncBatchNorm>>(0);
  Engine alone = Mode().engine(model, {}, {.world = World::single_process()});
  const at::Tensor x = Batch{.slot = rank()}.normal({4, 5, 3});
  EXPECT_TRUE(near(alone.forward([&] { return model->loss(x); }),
                   seeded<Normalised<nn::BatchNorm1d>>(0)->loss(x)));
}

TEST(SyncBatchNorm, MatchesOneProcessOnTheGlobalBatchOfUnevenRanks) {
  for_each({}, [](const Mode& mode) {
    for (const bool recomputes : {false, true}) {
      const auto model = seeded<Normalised<SyncBatchNorm>>(0);
      Engine engine = mode.engine(model, {"optimizer={type: 'SGD', params: {lr: 0.02}}"});
      const auto plain = seeded<Normalised<nn::BatchNorm1d>>(0);
      torch::optim::SGD sgd(plain->parameters(), 0.02);
      for (int64_t step = 0; step < 4; ++step) {
        const at::Tensor all =
            Batch{.step = step}.normal({world_size() * world_size() + 1, 5, 3}) + 2;
        const at::Tensor own =
            all.slice(0, rank() == 0 ? 0 : rank() * rank() + 1, (rank() + 1) * (rank() + 1) + 1);
        const auto loss = [&](const at::Tensor& x) { return model->loss(x); };
        engine.backward(
            engine.forward([&] { return recomputes ? checkpoint(loss, own) : loss(own); }),
            {.weight = own.size(0)});
        engine.step();
        sgd.zero_grad();
        plain->loss(all).backward();
        sgd.step();
      }
      const StateDict state = engine.state_dict();
      EXPECT_TRUE(same_weights(state, *plain));
      for (const auto& buffer : plain->named_buffers()) {
        EXPECT_TRUE(near(state[buffer.key()], buffer.value())) << buffer.key();
      }
      model->eval();
      plain->eval();
      const at::Tensor x = Batch{}.normal({2, 5, 3});
      EXPECT_TRUE(near(engine.forward([&] { return model->loss(x); }), plain->loss(x), 1e-4));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
