#include <malloc.h>

#include <fstream>
#include <random>

#include "integrations/launch/local_ranks.h"
#include "tests/engine/harness/forked.h"
#include "tests/support/process.h"

namespace tessera::testing {
namespace {

constexpr int64_t kWarmUpSteps = 1000;
constexpr int64_t kEnduredSteps = 5000;

/// What a process holds. A leak of one small block in each step would be over 100 KiB of heap.
struct Holdings {
  explicit Holdings(const Engine& engine) {
    std::ifstream maps("/proc/self/maps");
    mappings = std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
    // Without what is shared: the rings between ranks are touched bit by bit until they wrap.
    std::array<int64_t, 3> pages{};
    std::ifstream("/proc/self/statm") >> pages[0] >> pages[1] >> pages[2];
    resident_bytes = (pages[1] - pages[2]) * sysconf(_SC_PAGESIZE);
    const struct mallinfo2 heap = mallinfo2();
    heap_bytes = static_cast<int64_t>(heap.uordblks + heap.hblkhd);
    for (const auto& kind : engine.memory().use) {
      for (const MemoryUse& tier : kind) ledger_bytes += tier.bytes;
    }
  }

  int64_t descriptors = descriptor_count();
  int64_t threads = thread_count();
  int64_t mappings = 0;
  int64_t resident_bytes = 0;
  int64_t heap_bytes = 0;
  int64_t ledger_bytes = 0;
};

void expect_flat(const Holdings& before, const Holdings& after) {
  EXPECT_EQ(after.descriptors, before.descriptors);
  EXPECT_EQ(threads_beyond(before.threads), 0);
  EXPECT_EQ(after.ledger_bytes, before.ledger_bytes);
#ifndef __SANITIZE_ADDRESS__  // It keeps what is freed.
  EXPECT_LE(after.mappings - before.mappings, 8);
  EXPECT_LE(after.heap_bytes - before.heap_bytes, 64 << 10);
  EXPECT_LE(after.resident_bytes - before.resident_bytes, 4 << 20);
#endif
}

/// Each rank runs other layers in each batch, and needs a large block of another size.
at::Tensor wander(Mlp& net, at::Tensor x, const Batch& batch) {
  std::minstd_rand random(batch.step * 100 + batch.slot + 1);
  random.discard(2);
  const at::Tensor scratch = at::ones({static_cast<int64_t>(10'000 + random() % 50'000)});
  for (auto left = 1 + random() % 3; left > 0; --left) {
    x = net.layers[random() % net.layers.size()](x).tanh();
  }
  return x;
}

void endure(const Mode& mode, const std::filesystem::path& folder) {
  const auto model = seeded<Mlp>(0, std::vector<int64_t>(4, 14));
  model->route = wander;
  std::vector<std::string> settings{
      "gradient_clipping=1", "steps_per_print=10", "wall_clock_breakdown=true",
      "scheduler={type: 'WarmupCosineLR', params: {warmup_num_steps: 9, total_num_steps: 9000}}"};
  for (const char* monitor : {"csv_monitor", "tensorboard"}) {
    settings.push_back(c10::str(monitor, ".enabled=true"));
    settings.push_back(c10::str(monitor, ".output_path=", (folder / monitor).string()));
  }
  Engine engine = mode.engine(model, settings);
  Ema ema(engine, 0.9);
  const auto evaluate = [&] {
    const at::NoGradGuard no_grad;
    Batch batch = next_batch(engine);
    batch.slot += 50;
    const at::Tensor loss = engine.forward([&] { return model->loss(batch); });
    engine.record("Eval/loss", engine.world().all_reduce(loss.item<double>(), ReduceOp::mean));
  };
  const auto train_until = [&](int64_t step) {
    while (engine.global_steps() < step) {
      train(engine, *model, 10);
      evaluate();
      ema.update();
      if (engine.global_steps() % 250 != 0) continue;
      ema.with_weights(evaluate);
      engine.save_checkpoint(folder / "checkpoints", {.keep_last = 1, .asynchronous = true});
    }
    engine.wait_for_checkpoint();
    engine.world().barrier();
    return Holdings(engine);
  };
  const Holdings before = train_until(kWarmUpSteps);
  const Holdings after = train_until(kEnduredSteps);
  expect_flat(before, after);
  std::printf("rank %d, %s: heap %+ld bytes, resident %+ld, mappings %+ld\n", rank(),
              mode.name().c_str(), after.heap_bytes - before.heap_bytes,
              after.resident_bytes - before.resident_bytes, after.mappings - before.mappings);
}

void endure_on_two_ranks(const Mode& mode, const WorldOptions& options = {}) {
  const TemporaryFolder folder;
  const ReservedPort port;
  const Forks forks(2, port.number(), [&] {
    constexpr unsigned kSecondsAllowed = 500;
    alarm(kSecondsAllowed);
    World::from_environment(options);
    endure(mode, folder.path());
  });
  EXPECT_THAT(forks.wait(), ElementsAre(0, 0)) << mode.name();
}

TEST(Memory, StaysFlatOver5000StepsAtStage3) { endure_on_two_ranks({.stage = 3}); }

TEST(Memory, StaysFlatOver5000StepsWithReplicatedWeightsAndMasters) {
  endure_on_two_ranks({.stage = 1, .dtype = at::kBFloat16});
}

// These take minutes: failure_test --gtest_also_run_disabled_tests --gtest_filter='Memory.*'
TEST(Memory, DISABLED_StaysFlatInTheOtherModes) {
  endure_on_two_ranks({.stage = 0, .accumulation = 2});
  endure_on_two_ranks(
      {.stage = 2, .offload = Offload::cpu, .place = Place::late, .dtype = at::kHalf});
  endure_on_two_ranks({.stage = 3, .offload = Offload::nvme});
  endure_on_two_ranks({.stage = 3}, {.shared_memory = false});
}

}  // namespace
}  // namespace tessera::testing
