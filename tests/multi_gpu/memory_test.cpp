// What LibTorch's allocator and the system count, against the bytes per parameter of docs/zero.md.

#include <ATen/DeviceAccelerator.h>
#include <malloc.h>

#include "offload/host/limits.h"
#include "tests/multi_gpu/large_nets.h"

namespace tessera::testing {
namespace {

constexpr double kMiB = 1 << 20;

c10::CachingAllocator::Stat allocated_bytes() {
  return at::accelerator::getDeviceStats(device().index()).allocated_bytes[0];
}

struct Footprint {
  double parameters = 0;
  double activations = 0;
  double device = 0;  ///< The peak, construction included.
  double host = 0;
  MemoryReport report;
};

/// Over what the process holds when it is called. Few tokens leave the state most of the memory.
Footprint train_and_measure(const Mode& mode, int64_t layers) {
  malloc_trim(0);
  at::accelerator::resetPeakStats(device().index());
  const int64_t idle_device = allocated_bytes().current;
  const int64_t idle_host = offload::resident_bytes();
  Footprint found;
  const auto model = from_model_config(gpt_config()
                                           .set("n_layer", layers)
                                           .set("n_embd", sized(512, 256))
                                           .set("n_head", 8)
                                           .set("vocab_size", 512),
                                       {.dropout = false});
  for (const at::Tensor& each : model->parameters()) found.parameters += each.numel();
  Engine engine = mode.engine(model, default_units());
  const at::Tensor tokens = at::arange(32).view({1, -1}).to(device());
  while (engine.global_steps() < 2) {
    const int64_t before = allocated_bytes().current;
    const at::Tensor loss = engine.forward([&] { return model->loss(tokens, tokens); });
    found.activations = allocated_bytes().current - before;
    engine.backward(loss);
    engine.step();
  }
  malloc_trim(0);
  found.device = allocated_bytes().peak - idle_device;
  found.host = offload::resident_bytes() - idle_host;
  found.report = engine.memory();
  return found;
}

void expect_planned_memory(const Mode& mode) {
  const int64_t idle = allocated_bytes().current;
  const Footprint found = train_and_measure(mode, 24);
  const auto bytes = [&](int each, int sharded_from) {
    return found.parameters * each / (mode.stage >= sharded_from ? world_size() : 1);
  };
  const double all = bytes(12, 1) + bytes(4, 2) + bytes(2, 3);
  const double on_host =
      mode.offload == Offload::none ? 0 : all - (mode.stage < 3 ? bytes(2, 3) : 0);
  const auto buffers = [&](MemoryTier tier) {
    return static_cast<double>(found.report.of(MemoryKind::buffers, tier).peak_bytes +
                               found.report.of(MemoryKind::gathered_weights, tier).peak_bytes);
  };
  const std::string row = row_of(mode);
  const double planned = all - on_host + buffers(MemoryTier::device) + found.activations;
  expect_to_hold({row, "MiB on the GPU", found.device / kMiB});
  expect_to_hold({row, "That over the plan", found.device / planned, 1.1});
  if (on_host > 0) {
    expect_to_hold({row, "Host memory over the plan",
                    found.host / (on_host + buffers(MemoryTier::host)), 1.1});
  }
  expect_to_hold(
      {row, "Buffers over the state",
       (buffers(MemoryTier::device) + buffers(MemoryTier::host)) / (18 * found.parameters), 0.1});
  expect_to_hold({row, "MiB left on the GPU", (allocated_bytes().current - idle) / kMiB, 1});
}

TEST_F(Gpu, MemoryFollowsThePlan) {
  if (place() != Place::gpu) GTEST_SKIP() << "the simulated accelerator has no such counts";
  at::empty({1}, device());  // The allocator has no counts before its first use.
  for (Mode mode : {Mode{0}, Mode{3}, Mode{2, Offload::cpu}, Mode{3, Offload::cpu}}) {
    // With accumulation, every stage holds the gradients that its plan says.
    mode = {mode.stage, mode.offload, Place::gpu, 2, at::kBFloat16};
    train_and_measure(mode, 1);  // Loads the kernels, and makes cuBLAS's workspaces.
    expect_planned_memory(mode);
  }
}

}  // namespace
}  // namespace tessera::testing
