#include "tests/engine/harness/parity.h"

#include <thread>

#include "tests/engine/every_mode.h"

namespace tessera::testing {
namespace {

const std::vector<Offload> kEveryOffload = {Offload::none, Offload::cpu, Offload::nvme};

void plain_parity(const Mode& mode) { expect_parity_in(mode); }

TEST(Parity, HoldsInFp32OnTheCpu) {
  for_each({.offloads = kEveryOffload, .accumulations = {1, 4}}, plain_parity);
}

TEST(Parity, HoldsInFp32OnTheSimulatedAccelerator) {
  for_each(
      {.offloads = kEveryOffload, .places = {Place::late, Place::early}, .accumulations = {1, 4}},
      plain_parity);
}

TEST(Parity, HoldsInMixedPrecision) {
  for_each({.accumulations = {1, 2}, .dtypes = {at::kBFloat16, at::kHalf}}, plain_parity);
  for_each({.stages = {1, 2, 3},
            .offloads = kEveryOffload,
            .places = {Place::late, Place::early},
            .accumulations = {2},
            .dtypes = {at::kBFloat16}},
           plain_parity);
}

TEST(Parity, HoldsWithPartOfTheStateOffloaded) {
  const Modes modes{.stages = {3},
                    .offloads = {Offload::cpu, Offload::nvme},
                    .places = {Place::late, Place::early}};
  for_each(modes, [](const Mode& mode) {
    expect_parity_in(mode, {"zero_optimization.offload_optimizer.ratio=0.05"});
    expect_parity_in(mode, {"zero_optimization.offload_optimizer=null"});
    expect_parity_in(mode, {"zero_optimization.offload_param=null"});
  });
}

// F10
TEST(Parity, HoldsWithAnyBucketWithAndWithoutOverlap) {
  for_each({.places = {Place::cpu, Place::late}}, [](const Mode& mode) {
    for (const std::string size : {"1", "5e8"}) {
      for (const std::string overlap : {"true", "false"}) {
        SCOPED_TRACE(c10::str("bucket ", size, ", overlap ", overlap));
        expect_parity_in(mode,
                         {"tessera.unit_size=null", "zero_optimization.overlap_comm=" + overlap,
                          "zero_optimization.reduce_bucket_size=" + size});
      }
    }
    expect_parity_in(mode, {"tessera.synchronous=true"});
  });
}

// F10
TEST(Parity, HoldsWhenOneRankDelaysEveryCollective) {
  for_every_mode([](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model, {"tessera.unit_size=1"});
    for (const at::Tensor& each : model->parameters()) {
      each.register_hook([](const at::Tensor& /*gradient*/) {
        if (rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      });
    }
    Reference reference(seeded<Mlp>(0));
    expect_parity(engine, *model, reference, 5);
  });
}

// F42
TEST(Parity, HoldsWhenRanksRunLayersInOppositeOrdersOrSkipOne) {
  const auto build = [] {
    auto model = seeded<Mlp>(0, std::vector<int64_t>{6, 6, 6});
    model->route = [](Mlp& net, const at::Tensor& x, const Batch& batch) {
      if (batch.rank == 0) return net.forward(x);
      const at::Tensor hidden = net.layers[1](x).tanh();
      return batch.step % 4 < 2 ? net.layers[0](hidden) : hidden;
    };
    return model;
  };
  const auto body = [&](const Mode& mode) {
    const auto model = build();
    Engine engine = mode.engine(model, {"tessera.unit_size=1"});
    Reference reference(build(), mode.accumulation);
    expect_parity(engine, *model, reference, 9);
  };
  for_each({}, body);
  for_every_mode(body, 2);
}

TEST(Parity, HoldsForChannelsLastWeightsWhichKeepTheirFormat) {
  struct Convolution : Net {
    Convolution() {
      register_module("conv", conv);
      conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
    }
    at::Tensor loss(const Batch& batch) override {
      return conv(batch.normal({2, 3, 5, 5})).square().mean();
    }
    torch::nn::Conv2d conv{3, 4, 3};
  };
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Convolution>(0);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Convolution>(0));
    expect_parity(engine, *model, reference, 5);
    EXPECT_TRUE(model->conv->weight.is_contiguous(at::MemoryFormat::ChannelsLast));
  });
}

TEST(Parity, HoldsUnderAutocast) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model, {"torch_autocast={enabled: true, dtype: 'bf16'}"});
    const auto plain = seeded<Mlp>(0);
    plain->route = [](Mlp& net, at::Tensor x, const Batch& /*batch*/) {
      for (const auto& layer : net.layers) {
        x = at::linear(x.to(at::kBFloat16), layer->weight.to(at::kBFloat16),
                       layer->bias.to(at::kBFloat16))
                .tanh();
      }
      return x;
    };
    // This way the mean is taken in fp32, after each rank's 16-bit backward.
    Reference reference(seeded<Mlp>(0));
    reference.compute_with(plain, at::kFloat, 1);
    expect_parity(engine, *model, reference, 5, 1e-4);
    EXPECT_EQ(engine.forward([&] {
                      return model->forward(at::ones({1, 7}));
                    })
                  .scalar_type(),
              at::kBFloat16);
    EXPECT_EQ(model->layers[0]->weight.scalar_type(), at::kFloat);
  });
}

}  // namespace
}  // namespace tessera::testing
