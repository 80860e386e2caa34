#include "tests/engine/harness/parity.h"

namespace tessera::testing {
namespace {

TEST(World, ReducesGathersAndBroadcastsTensorsOfAnyLayout) {
  const World world = World::from_environment();
  const int n = world.size();
  EXPECT_EQ(world.rank(), rank());
  EXPECT_EQ(world.local_size(), world_size());
  EXPECT_EQ(world.all_reduce(rank() + 1.0), n * (n + 1) / 2.0);
  EXPECT_EQ(world.all_reduce(rank(), ReduceOp::max), n - 1);
  for_each({.stages = {0}, .places = {Place::cpu, Place::late}}, [&](const Mode& mode) {
    const at::Tensor base = at::arange(6.0).view({2, 3}).t();
    const at::Tensor mine = (base + rank()).to(mode.device());
    const at::Tensor all = world.all_gather(mine);
    EXPECT_EQ(all.device(), mode.device());
    for (int other = 0; other < n; ++other) EXPECT_TRUE(near(all[other], base + other, 0));
    const at::Tensor mean = mine.clone();
    world.all_reduce(mean, ReduceOp::mean);
    EXPECT_TRUE(near(mean, base + (n - 1) / 2.0, 0));
    world.broadcast(mine, n - 1);
    EXPECT_TRUE(near(mine, base + (n - 1), 0));
  });
}

TEST(World, ReducesEveryDtypeOnTheDeviceOfAnEngine) {
  for_each({.stages = {0}, .places = {Place::cpu, Place::late}}, [](const Mode& mode) {
    const Engine engine = mode.engine(seeded<Mlp>(0));
    const auto reduced = [&](const at::Tensor& own, ReduceOp op) {
      const at::Tensor values = own.to(mode.device(), own.scalar_type(), false, /*copy=*/true);
      engine.world().all_reduce(values, op);
      return values.cpu();
    };
    const int n = world_size();
    for (const at::ScalarType dtype : {at::kByte, at::kShort, at::kLong, at::kHalf, at::kDouble}) {
      const at::Tensor own = at::full({5}, rank() + 1, dtype);
      EXPECT_TRUE(reduced(own, ReduceOp::sum).equal(at::full({5}, n * (n + 1) / 2, dtype)));
      EXPECT_TRUE(reduced(own, ReduceOp::min).equal(at::ones({5}, dtype)));
      EXPECT_TRUE(reduced(own, ReduceOp::max).equal(at::full({5}, n, dtype)));
    }
    // In bf16, 256 + 1 is 256.
    const at::Tensor narrow = at::full({}, rank() == 0 ? 256 : 1, at::kBFloat16);
    EXPECT_EQ(reduced(narrow, ReduceOp::sum).item<int>(), n == 3 ? 258 : 256);
    EXPECT_TRUE(reduced(at::full({}, rank() == 0, at::kBool), ReduceOp::sum).item<bool>());
    const at::Tensor complex = at::complex(at::ones({2}), at::full({2}, 2.0F));
    EXPECT_TRUE(reduced(complex, ReduceOp::mean).equal(complex));
    const at::Tensor last_is_nan = at::full({}, rank() == n - 1 ? NAN : 1.0F);
    EXPECT_TRUE(reduced(last_is_nan, ReduceOp::max).isnan().item<bool>());
    EXPECT_EQ(reduced(at::empty({0, 3}), ReduceOp::sum).size(1), 3);

    const at::Tensor anywhere = at::ones({3}).to(rank() == 0 ? at::kCPU : mode.device());
    engine.world().all_reduce(anywhere);
    EXPECT_TRUE(near(anywhere, at::full({3}, static_cast<float>(n)), 0));
  });
}

TEST(World, SurvivesATensorThatItCannotReadAndReducesOneFromInference) {
  const auto model = seeded<Mlp>(0);
  const Engine engine = Mode{.stage = 3}.engine(model);
  EXPECT_THAT(refusal<c10::Error>([&] { engine.world().broadcast(model->layers[0]->weight); }),
              HasSubstr("0.weight"));
  const at::Tensor loss = [] {
    const c10::InferenceMode inference;
    return at::ones({});
  }();
  engine.world().all_reduce(loss);
  EXPECT_EQ(loss.item<int>(), world_size());
}

TEST(World, FromABroadcastTrainsOverTcpBesideTheFirst) {
  const World first = World::from_environment();
  const auto broadcast = [&](void* data, size_t bytes) {
    first.broadcast(at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte));
  };
  const World second =
      World::from_broadcast(rank(), world_size(), broadcast, {.shared_memory = false});
  for_each({.places = {Place::cpu, Place::late}, .accumulations = {2}},
           [&](const Mode& mode) { expect_parity_in(mode, {}, {.world = second}); });
}

TEST(World, ServesTheUserInsideForwardAndBackward) {
  for_each({}, [](const Mode& mode) {
    const auto model = seeded<Mlp>(0);
    Engine engine = mode.engine(model, {"tessera.unit_size=1"});
    double sum = 0;
    model->route = [&](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      const at::Tensor hidden = net.layers[1](net.layers[0](x).tanh()).tanh();
      sum += engine.world().all_reduce(1);
      hidden.register_hook(
          [&](const at::Tensor& /*gradient*/) { sum += engine.world().all_reduce(1); });
      return net.layers[2](hidden).tanh();
    };
    Reference reference(seeded<Mlp>(0));
    expect_parity(engine, *model, reference, 4);
    EXPECT_EQ(sum, 8 * world_size());
  });
}

TEST(SharedMemory, HasNoNameAndIsSmallAndClosedToOtherUsers) {
  SKIP_UNLESS(world_size() > 1);
  World::from_environment().barrier();
  int found = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(entry, closed);
    if (target.find("memfd:tessera") == std::string::npos) continue;
    ++found;
    EXPECT_EQ(entry.hard_link_count(), 0);
    EXPECT_LE(entry.file_size(), (64U << 20) * world_size());
    using std::filesystem::perms;
    EXPECT_EQ(entry.status().permissions() & (perms::group_all | perms::others_all), perms::none);
  }
  EXPECT_GE(found, 1);
}

}  // namespace
}  // namespace tessera::testing
