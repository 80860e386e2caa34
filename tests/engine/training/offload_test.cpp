#include "tests/engine/harness/reference.h"
#include "tests/host/scratch.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

TEST(Offloading, LeavesOnTheDeviceOnlyWhatThePlanSays) {
  const Modes modes{.stages = {2, 3},
                    .offloads = {Offload::cpu, Offload::nvme},
                    .places = {Place::late},
                    .dtypes = {at::kBFloat16}};
  for_each(modes, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0, std::vector<int64_t>{96, 96, 96});
    Engine engine = mode.engine(model, {"zero_optimization.stage3_param_persistence_threshold=0"});
    train(engine, *model, 2);
    const MemoryReport memory = engine.memory();
    const int64_t share = 2 * 96 * 97 / world_size();
    const MemoryTier tier = mode.offload == Offload::cpu ? MemoryTier::host : MemoryTier::nvme;
    EXPECT_EQ(memory.of(MemoryKind::optimizer_state, tier).bytes, 8 * share);
    EXPECT_EQ(memory.of(MemoryKind::masters, tier).bytes, 4 * share);
    // Without accumulation, the host keeps them as they arrive.
    const MemoryTier gradients = mode.stage == 3 ? tier : MemoryTier::host;
    EXPECT_EQ(memory.of(MemoryKind::gradients, gradients).bytes,
              (gradients == MemoryTier::host ? 2 : 4) * share);
    EXPECT_EQ(memory.of(MemoryKind::weights, MemoryTier::device).bytes,
              mode.stage == 3 ? 0 : 2 * share * world_size());
  });
}

TEST(Offloading, SendsSixteenBitsOverTheBusAndNeverWaitsOnTheWholeDevice) {
  SKIP_UNLESS(world_size() == 1);
  const Modes modes{.stages = {1, 2, 3},
                    .offloads = {Offload::cpu},
                    .places = {Place::late},
                    .accumulations = {1, 3},
                    .dtypes = {at::kBFloat16}};
  for_each(modes, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0, std::vector<int64_t>{512, 512});
    Engine engine = mode.engine(
        model, {"zero_optimization.offload_param.device=none", "tessera.unit_size=1e5"});
    const auto counters_after_a_step = [&] {
      train(engine, *model, 1);
      engine.wait_for_update();
      return simulated_counters();
    };
    const SimulatedCounters before = counters_after_a_step();
    const SimulatedCounters after = counters_after_a_step();
    const double bytes = 2 * 512 * 513;
    EXPECT_NEAR(after.bytes_to_device - before.bytes_to_device, bytes, 0.05 * bytes);
    EXPECT_NEAR(after.bytes_to_host - before.bytes_to_host, mode.accumulation * bytes,
                0.05 * bytes);
    EXPECT_EQ(after.device_synchronizations, before.device_synchronizations);
  });
}

/// Runs `between` after each of five steps, in which the last layer has a gradient only at first.
StateDict weights_after(const Mode& mode, const std::function<void(Engine&, Mlp&)>& between) {
  const auto model = seeded<Mlp>(0);
  model->route = [](Mlp& net, const at::Tensor& x, const Batch& batch) {
    return batch.step < 2 ? net.forward(x) : net.layers[1](net.layers[0](x));
  };
  Engine engine = mode.engine(model, {"optimizer={type: 'SGD', params: {lr: 0.1}}"});
  for (int step = 0; step < 5; ++step) {
    train(engine, *model, 1);
    between(engine, *model);
  }
  return engine.state_dict();
}

TEST(Offloading, FindsEveryEditThoughTheWeightsStayOnTheDevice) {
  SKIP_UNLESS(world_size() == 1);  // More ranks round their mean on its way to the host.
  const auto edit = [](Engine& engine, Mlp& net) {
    const at::Tensor weight = net.layers[1]->weight.data();
    if (engine.global_steps() == 2) weight[3][2].fill_(0.5);
    if (engine.global_steps() == 3) net.layers[2]->bias.data().zero_();
    if (engine.global_steps() != 4) return;
    // The weight ends as it was, but its master does not.
    const at::Tensor kept = weight.clone();
    engine.set_parameter("1.weight", at::ones({13, 5}));
    weight.copy_(kept);
  };
  for_each({.stages = {2}, .places = {Place::late, Place::early}, .dtypes = {at::kBFloat16}},
           [&](Mode mode) {
             const StateDict expected = weights_after(mode, edit);
             mode.offload = Offload::cpu;
             EXPECT_TRUE(identical(weights_after(mode, edit), expected));
           });
}

TEST(Offloading, GivesTheSameBitsWhetherGradientsLandOrAreSummed) {
  const Modes modes{.stages = {2},
                    .offloads = {Offload::cpu},
                    .places = {Place::late, Place::early},
                    .dtypes = {at::kBFloat16}};
  for_each(modes, [](const Mode& mode) {
    const auto run = [&](bool reads_gradients) {
      const auto model = seeded<Mlp>(0, std::vector<int64_t>{2, 20, 20});
      // One unit, of which every rank has a part of that weight.
      Engine engine = mode.engine(model, {"gradient_clipping=0.01", "tessera.unit_size=1e6"});
      // The first of these is dropped again, but may leave fp32 sums.
      for (int step = 0; step < 4; ++step) {
        engine.backward(engine.forward([&] { return model->loss(next_batch(engine)); }),
                        {.weight = 3.0 + rank()});
        if (step > 0) engine.step();
        if (step > 0) continue;
        if (reads_gradients) engine.get_gradient("1.weight");
        engine.zero_grad();
      }
      return std::pair(engine.state_dict(), engine.memory().of(MemoryKind::gradients).bytes);
    };
    const auto [landed, landed_bytes] = run(false);
    const auto [summed, summed_bytes] = run(true);
    EXPECT_TRUE(identical(summed, landed));
    EXPECT_EQ(summed_bytes, 2 * landed_bytes);
  });
}

TEST(Offloading, ReadsAGradientThatIsStillOnItsWay) {
  for_each(
      {.stages = {2}, .offloads = {Offload::cpu}, .places = {Place::late}}, [](const Mode& mode) {
        const auto model = seeded<Mlp>(0);
        Engine engine = mode.engine(model);
        Reference reference(seeded<Mlp>(0));
        reference.accumulate(0);
        run_batch(engine, *model);
        EXPECT_TRUE(near(engine.get_gradient("0.weight"), reference.model->parameters()[0].grad()));
      });
}

// Only without offload do the whole tensors of an opaque optimizer travel between devices.
TEST(Offloading, LeavesAnOpaqueOptimizerTheSameWhereverItRuns) {
  struct OpaqueSgd : torch::optim::SGD {
    using SGD::SGD;
  };
  const Modes modes{.stages = {1},
                    .offloads = {Offload::none, Offload::nvme},
                    .places = {Place::late, Place::early}};
  for_each(modes, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    const auto plain = seeded<Mlp>(0);
    const auto sgd = [](const Net& net) -> OptimizerPtr {
      return std::make_shared<OpaqueSgd>(net.parameters(), torch::optim::SGDOptions(0.05));
    };
    Engine engine = mode.engine(model, {}, {.optimizer = sgd(*model)});
    Reference reference(plain, 1, sgd(*plain));
    expect_parity(engine, *model, reference, 3);
  });
}

// F29
TEST(Offloading, RefusesAModelThatCannotFitWithTheNumbers) {
  const auto build = [] {
    return build_deferred([] {
      torch::nn::Sequential layers;
      for (int i = 0; i < 4; ++i) {
        layers->push_back(
            torch::nn::Linear(torch::nn::LinearOptions(1 << 22, 1 << 22).bias(false)));
      }
      return layers;
    });
  };
  for_each(
      {.stages = {1, 2, 3}, .offloads = {Offload::cpu, Offload::nvme}, .places = {Place::late}},
      [&](const Mode& mode) {
        const std::string message = refusal([&] { mode.engine(build()); });
        EXPECT_THAT(message, ::testing::ContainsRegex("need [0-9]{15,16} bytes.* are available"));
        // Below stage 3, gradients stay in host memory.
        const bool on_disk = mode.offload == Offload::nvme && mode.stage == 3;
        EXPECT_THAT(message, HasSubstr(on_disk ? "disk in" : "host memory"));
      });
}

// F31
TEST(Offloading, StreamsAWeightThatIsLargerThanItsBuffers) {
  for_each({.stages = {2, 3}, .offloads = {Offload::nvme}, .places = {Place::cpu, Place::late}},
           [](const Mode& mode) {
             const std::vector<int64_t> widths{7, 201, 203, 3};
             const auto model = seeded<Mlp>(0, widths);
             Engine engine =
                 mode.engine(model, {"zero_optimization.offload_param.buffer_size=100",
                                     "zero_optimization.offload_param.buffer_count=1",
                                     "zero_optimization.offload_optimizer.buffer_count=1"});
             Reference reference(seeded<Mlp>(0, widths));
             expect_parity(engine, *model, reference, 3);
           });
}

// F30
TEST(Offloading, NamesTheFolderWhenTheDiskIsFull) {
  const TemporaryFolder folder;
  const auto model = seeded<Mlp>(0, std::vector<int64_t>{201, 203});
  const Mode mode{.stage = 2, .offload = Offload::nvme};
  Engine engine = mode.engine(
      model, {"zero_optimization.offload_optimizer.nvme_path=" + folder.path().string()},
      {.world = World::single_process()});
  run_batch(engine, *model);
  const std::string message = refusal<FileError>([&] {
    const test::FullDisk full(4096);
    engine.step();
  });
  EXPECT_THAT(message, HasSubstr(folder.path().string()));
  EXPECT_THAT(refusal([&] { run_batch(engine, *model); }), HasSubstr("an earlier step failed"));
}

}  // namespace
}  // namespace tessera::testing
