#include <sys/resource.h>

#include "tests/engine/harness/reference.h"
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
    EXPECT_EQ(memory.of(MemoryKind::gradients, mode.stage == 3 ? tier : MemoryTier::host).bytes,
              4 * share);
    EXPECT_EQ(memory.of(MemoryKind::weights, MemoryTier::device).bytes,
              mode.stage == 3 ? 0 : 2 * share * world_size());
  });
}

TEST(Offloading, SendsSixteenBitsOverTheBusAndNeverWaitsOnTheWholeDevice) {
  SKIP_UNLESS(world_size() == 1);
  const Modes modes{.stages = {2},
                    .offloads = {Offload::cpu},
                    .places = {Place::late},
                    .dtypes = {at::kBFloat16}};
  for_each(modes, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0, std::vector<int64_t>{256, 256});
    Engine engine = mode.engine(model);
    train(engine, *model, 1);
    const SimulatedCounters before = simulated_counters();
    train(engine, *model, 1);
    const SimulatedCounters after = simulated_counters();
    const double bytes = 2 * 256 * 257;
    EXPECT_NEAR(after.bytes_to_device - before.bytes_to_device, bytes, 0.05 * bytes);
    // The gradients, and the weights, in which the update looks for edits.
    EXPECT_NEAR(after.bytes_to_host - before.bytes_to_host, 2 * bytes, 0.05 * bytes);
    EXPECT_EQ(after.device_synchronizations, before.device_synchronizations);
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
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit full{4096, limit.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  const std::string message = refusal<FileError>([&] { engine.step(); });
  setrlimit(RLIMIT_FSIZE, &limit);
  signal(SIGXFSZ, handler);
  EXPECT_THAT(message, HasSubstr(folder.path().string()));
  EXPECT_THAT(refusal([&] { run_batch(engine, *model); }), HasSubstr("an earlier step failed"));
}

}  // namespace
}  // namespace tessera::testing
