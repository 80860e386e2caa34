// The layout that cuDNN wants, on a device whose values mean something.

#include <torch/library.h>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

/// As cuDNN has it: all matrices, then room for the biases, and no padding.
at::Tensor flatten_like_cudnn(at::TensorList weights, int64_t /*per_layer*/, int64_t /*inputs*/,
                              int64_t /*mode*/, int64_t /*hidden*/, int64_t /*projected*/,
                              int64_t /*layers*/, bool /*batch_first*/, bool /*bidirectional*/) {
  int64_t numel = 5;
  for (const at::Tensor& each : weights) numel += each.numel();
  at::Tensor buffer = at::zeros({numel}, weights[0].options());
  int64_t offset = 0;
  for (const int64_t dimensions : {2, 1}) {
    for (const at::Tensor& each : weights) {
      if (each.dim() != dimensions) continue;
      each.set_(buffer.narrow(0, offset, each.numel()).view_as(each));
      offset += each.numel();
    }
  }
  return buffer;
}

struct Recurrences : Net {
  Recurrences() {
    register_module("in", in);
    register_module("lstm", lstm);
    register_module("gru", gru);
    lstm->named_parameters()["bias_ih_l1"].set_requires_grad(false);
  }
  at::Tensor loss(const Batch& batch) override {
    const at::Tensor x = std::get<0>(lstm(in(batch.normal({3, 2, 4}))));
    return (std::get<0>(gru(x)) - batch.normal({3, 2, 3}, 1)).square().mean();
  }
  torch::nn::Linear in{4, 3};
  torch::nn::LSTM lstm{torch::nn::LSTMOptions(3, 5).num_layers(2).bidirectional(true)};
  torch::nn::GRU gru{torch::nn::GRUOptions(10, 3).bias(false)};
};

/// What LibTorch looks for before it hands an RNN to cuDNN.
void expect_flat(const std::vector<at::Tensor>& weights) {
  const at::Tensor buffer = at::empty({0}).set_(weights[0].storage());
  int64_t offset = 0;
  for (const int64_t dimensions : {2, 1}) {
    for (const at::Tensor& each : weights) {
      if (each.dim() != dimensions) continue;
      EXPECT_EQ(each.const_data_ptr<float>(), buffer.const_data_ptr<float>() + offset);
      offset += each.numel();
    }
  }
  EXPECT_TRUE(near(buffer.slice(0, offset), at::zeros({5}), 0));
}

TEST(RnnWeights, LieAsTheDeviceWantsThemAndTrainAsEver) {
  torch::Library device(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  device.impl("_cudnn_rnn_flatten_weight", TORCH_FN(flatten_like_cudnn));
  for_each({.offloads = {Offload::none, Offload::nvme}}, [](const Mode& mode) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto model = seeded<Recurrences>(0);
    Engine engine = mode.engine(model, {"zero_optimization.stage3_param_persistence_threshold=30"});
    Reference reference(seeded<Recurrences>(0));
    expect_parity(engine, *model, reference, 2);
    engine.save_checkpoint(folder.path());
    const at::Tensor first = model->lstm->all_weights()[0];
    engine.with_gathered({"lstm"}, [&] {
      const at::Tensor alias = first.data();
      first.set_data(at::ones_like(first));
      engine.get_parameter("in.bias");
      EXPECT_EQ(alias.storage().nbytes(), first.storage().nbytes());
    });
    engine.load_checkpoint(folder.path());
    expect_parity(engine, *model, reference, 1);
    engine.with_gathered({"lstm", "gru"}, [&] {
      expect_flat(model->lstm->all_weights());
      expect_flat(model->gru->all_weights());
    });
  });
}

TEST(RnnWeights, ResumeWithCompactMomentsThoughTheyLieAcrossBlocks) {
  torch::Library device(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  device.impl("_cudnn_rnn_flatten_weight", TORCH_FN(flatten_like_cudnn));
  for (const Mode& mode : {Mode{.stage = 1}, Mode{.stage = 3, .offload = Offload::nvme}}) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    const auto model = seeded<Recurrences>(0);
    Engine engine = mode.engine(model, {"tessera.moment_bits=8"});
    Reference reference(seeded<Recurrences>(0));
    expect_parity(engine, *model, reference, 2, 2e-3);
    engine.save_checkpoint(folder.path());
    train(engine, *model, 2);
    const StateDict expected = engine.state_dict();
    engine.load_checkpoint(folder.path());
    train(engine, *model, 2);
    EXPECT_TRUE(identical(engine.state_dict(), expected));
  }
}

}  // namespace
}  // namespace tessera::testing
