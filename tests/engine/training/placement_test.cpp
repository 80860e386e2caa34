#include <c10/core/CachingDeviceAllocator.h>
#include <tessera/ema.h>

#include "tests/engine/harness/reference.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

constexpr int64_t kWidth = 96;
constexpr int64_t kLayers = 20;
constexpr int64_t kNumel = kLayers * kWidth * (kWidth + 1);
/// More than the whole model takes with all its state.
constexpr int64_t kActivationBytes = 4 << 20;

/// Twenty layers, each a unit, whose forward holds `activation_bytes`.
struct Placed {
  explicit Placed(const Mode& mode, std::vector<std::string> settings = {"tessera.placement=auto"})
      : engine(start(mode, std::move(settings))) {}

  static std::shared_ptr<Mlp> net() { return seeded<Mlp>(0, std::vector(kLayers + 1, kWidth)); }

  Engine start(const Mode& mode, std::vector<std::string> settings) {
    model->route = [this](Mlp& mlp, const at::Tensor& x, const Batch& batch) {
      const at::Tensor activations =
          at::empty({activation_bytes}, at::device(batch.device).dtype(at::kByte));
      return mlp.forward(x);
    };
    settings.insert(settings.begin(), {"tessera.unit_size=9400", "tessera.spare_device_memory=0.01",
                                       "zero_optimization.stage3_param_persistence_threshold=0"});
    return mode.engine(model, settings, {.log = log.sink()});
  }

  int64_t on(MemoryTier tier, MemoryKind kind) const {
    return engine.memory().of(kind, tier).bytes;
  }
  double offloaded_share() const {
    return static_cast<double>(on(MemoryTier::host, MemoryKind::optimizer_state)) /
           static_cast<double>(engine.memory().of(MemoryKind::optimizer_state).bytes);
  }

  int64_t activation_bytes = kActivationBytes;
  Log log;
  std::shared_ptr<Mlp> model = net();
  Engine engine;
};

/// Of fp32 gradients and moments.
int64_t state_bytes(const Mode& mode) {
  return mode.stage == 0 ? 8 * kNumel : 12 * kNumel / world_size();
}

/// What a run takes at most with nothing offloaded.
int64_t resident_bytes(const Mode& mode) {
  const int64_t before = simulated_counters().live_bytes;
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(mode.device().type());
  allocator->emptyCache();
  Placed run(mode, {});
  train(run.engine, *run.model, 2);
  const auto [free, total] = allocator->getMemoryInfo(0);
  return static_cast<int64_t>(total - free) - before;
}

TEST(AutomaticPlacement, OffloadsNothingWhereAllFits) {
  for_each({.stages = {0, 2, 3}, .places = {Place::late}}, [](const Mode& mode) {
    // With the first, it starts offloaded, and with the second it does not even that.
    for (const int64_t room : {resident_bytes(mode) * 115 / 100, int64_t{1} << 30}) {
      const SimulatedRoom limit(room);
      Placed run(mode);
      Ema ema(run.engine, 0.5);
      if (room < 1 << 30) run.activation_bytes -= 4 * kNumel;
      Reference reference(Placed::net());
      expect_parity(run.engine, *run.model, reference, 4);
      for (const MemoryKind kind :
           {MemoryKind::weights, MemoryKind::gradients, MemoryKind::optimizer_state}) {
        const MemoryUse host = run.engine.memory().of(kind, MemoryTier::host);
        EXPECT_EQ(room < 1 << 30 ? host.bytes : host.peak_bytes, 0);
      }
      EXPECT_THAT(run.log.text,
                  AllOf(HasSubstr("masters and optimizer state: "), Not(HasSubstr("on the host"))));
    }
  });
}

TEST(AutomaticPlacement, FillsWhatTheActivationsLeaveOnTheTightestRank) {
  for_each({.stages = {1, 3}, .places = {Place::late, Place::early}}, [](const Mode& mode) {
    const int64_t room = resident_bytes(mode) - state_bytes(mode) * 2 / 5;
    const SimulatedRoom limit(rank() == 0 ? room : 2 * room);
    Placed run(mode);
    Reference reference(Placed::net());
    expect_parity(run.engine, *run.model, reference, 5);
    EXPECT_GE(run.offloaded_share(), 0.4);
    EXPECT_LT(run.offloaded_share(), 0.9);
    EXPECT_EQ(run.engine.world().all_reduce(run.offloaded_share(), ReduceOp::min),
              run.offloaded_share());
    EXPECT_EQ(run.on(MemoryTier::host, MemoryKind::weights), 0);
    EXPECT_THAT(run.log.text, ::testing::ContainsRegex("state: .* on the device, .* on the host"));
  });
}

TEST(AutomaticPlacement, SumsGradientsOnTheDeviceIfAWindowAccumulates) {
  for_each({.stages = {2}, .places = {Place::late}, .accumulations = {2}}, [](const Mode& mode) {
    const SimulatedRoom limit(resident_bytes(mode) - state_bytes(mode) * 2 / 5);
    Placed run(mode, {"tessera.placement=auto", "tessera.overlap_update=true"});
    Reference reference(Placed::net(), 2);
    expect_parity(run.engine, *run.model, reference, 3);
    EXPECT_EQ(run.on(MemoryTier::host, MemoryKind::gradients), 0);
    EXPECT_GT(run.offloaded_share(), 0.5);
  });
}

TEST(AutomaticPlacement, TakesStateBackWhenAThirdStepNeedsMore) {
  for_each({.stages = {2}, .places = {Place::late}}, [](const Mode& mode) {
    const int64_t room = resident_bytes(mode) * 12 / 10;
    const SimulatedRoom limit(room);
    Placed run(mode, {"tessera.placement=auto", "tessera.spare_device_memory=0.05"});
    Reference reference(Placed::net());
    expect_parity(run.engine, *run.model, reference, 2);
    EXPECT_EQ(run.offloaded_share(), 0);
    const int64_t free = c10::getDeviceAllocator(mode.device().type())->getMemoryInfo(0).first;
    run.activation_bytes += free - room / 100;
    expect_parity(run.engine, *run.model, reference, 3);
    EXPECT_GT(run.offloaded_share(), 0);
  });
}

TEST(AutomaticPlacement, RemembersALongFirstBatchAndMakesRoomForAThaw) {
  for_each({.stages = {2}, .places = {Place::late}, .dtypes = {at::kHalf}}, [](const Mode& mode) {
    const SimulatedRoom limit(resident_bytes(mode) - 16 * kNumel / world_size() / 4);
    // The first updates are skipped.
    Placed run(mode, {"tessera.placement=auto", "fp16.initial_scale_power=26", "fp16.hysteresis=1",
                      "tessera.freeze=[{match: '1?'}]"});
    while (!run.engine.was_step_applied()) train(run.engine, *run.model, 1);
    EXPECT_GT(run.engine.skipped_steps(), 3);
    EXPECT_EQ(run.offloaded_share(), 0);
    run.activation_bytes = 0;
    train(run.engine, *run.model, 4);
    run.engine.unfreeze({"*"});
    train(run.engine, *run.model, 8);
    run.activation_bytes = kActivationBytes;
    train(run.engine, *run.model, 2);
    EXPECT_GT(run.offloaded_share(), 0);
    EXPECT_LT(run.offloaded_share(), 0.7);
  });
}

TEST(AutomaticPlacement, StepsAnOpaqueOptimizerOnTheDeviceOnlyIfAllFits) {
  const Mode mode{.stage = 2, .place = Place::late};
  for (const bool fits : {true, false}) {
    const SimulatedRoom limit(kActivationBytes + (fits ? 30 : 14) * kNumel);
    Placed run(mode, {"tessera.placement=auto", "optimizer={type: 'Lamb', params: {lr: 1e-3}}"});
    if (!fits) run.activation_bytes += 4 * kNumel;
    train(run.engine, *run.model, 3);
    EXPECT_EQ(run.log.text.find("step on the host") == std::string::npos, fits) << run.log.text;
  }
}

TEST(AutomaticPlacement, OverlapsAnUpdateBesideAnOpaqueOneOnTheDevice) {
  const Mode mode{.stage = 2, .place = Place::late};
  const int64_t room = resident_bytes(mode) - state_bytes(mode) / 4;
  const auto weights = [&](const std::string& overlap) {
    const SimulatedRoom limit(room);
    Placed run(mode, {"tessera.placement=auto", "tessera.overlap_update=" + overlap,
                      "tessera.freeze=[{match: '1?'}]",
                      "tessera.optimizers.biases={match: '*.bias', optimizer: {type: 'Lamb'}}"});
    train(run.engine, *run.model, 2);
    run.engine.unfreeze({"*"});
    train(run.engine, *run.model, 3);
    EXPECT_GT(run.offloaded_share(), 0);
    EXPECT_THAT(run.log.text, Not(HasSubstr("step on the host")));
    return run.engine.state_dict();
  };
  const StateDict expected = weights("false");
  EXPECT_TRUE(identical(weights("true"), expected));
}

TEST(AutomaticPlacement, MovesTheStateOfACheckpointThatWasLoadedFirst) {
  const Mode mode{.stage = 3, .place = Place::late};
  const TemporaryFolder folder = TemporaryFolder::shared();
  Reference reference(Placed::net());
  {
    Placed first(mode, {});
    expect_parity(first.engine, *first.model, reference, 2);
    first.engine.save_checkpoint(folder.path());
  }
  const SimulatedRoom limit(resident_bytes(mode) * 11 / 10);
  Placed run(mode);
  run.engine.load_checkpoint(folder.path());
  expect_parity(run.engine, *run.model, reference, 2);
  EXPECT_EQ(run.offloaded_share(), 0);
}

TEST(AutomaticPlacement, RefusesAModelThatFitsNowhere) {
  const auto model = build_deferred(
      [] { return torch::nn::Linear(torch::nn::LinearOptions(1 << 22, 1 << 22).bias(false)); });
  for_each({.stages = {3}, .places = {Place::cpu, Place::late}}, [&](const Mode& mode) {
    EXPECT_THAT(refusal([&] { mode.engine(model, {"tessera.placement=auto"}); }),
                AllOf(HasSubstr("GiB of each rank's model into host"), HasSubstr("nvme_path")));
  });
}

TEST(OutOfMemory, SaysWhatTakesTheDeviceAndWhichKeysMakeRoom) {
  SKIP_UNLESS(world_size() == 1);
  const auto error_of = [](const Mode& mode, int64_t room) {
    const SimulatedRoom limit(room);
    return refusal<c10::OutOfMemoryError>([&] {
      Placed run(mode, {});
      train(run.engine, *run.model, 2);
    });
  };
  const Mode resident{.stage = 2, .place = Place::late};
  const std::string in_forward = error_of(resident, resident_bytes(resident) - 1000);
  EXPECT_THAT(in_forward,
              AllOf(HasSubstr("no room for"), HasSubstr("727.5 KiB hold weights"),
                    HasSubstr("1.4 MiB hold optimizer state"), HasSubstr("hold activations"),
                    HasSubstr("tessera.placement"), HasSubstr("offload_optimizer.device"),
                    HasSubstr("bf16.enabled"), Not(HasSubstr("offload_param"))));
  EXPECT_EQ(in_forward.find("To make room"), in_forward.rfind("To make room"));
  EXPECT_THAT(error_of(resident, 100'000), HasSubstr("raise zero_optimization.stage"));
  EXPECT_THAT(error_of({3, Offload::cpu, Place::late, 1, at::kBFloat16}, kActivationBytes / 2),
              AllOf(HasSubstr("train_micro_batch_size_per_gpu"), HasSubstr("tessera::checkpoint"),
                    Not(HasSubstr("offload_optimizer")), Not(HasSubstr("bf16.enabled"))));
}

}  // namespace
}  // namespace tessera::testing
