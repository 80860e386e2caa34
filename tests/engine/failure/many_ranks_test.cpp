// Worlds so large that most ranks have no connection to each other.

#include "tests/engine/harness/forked.h"
#include "tests/support/process.h"

namespace tessera::testing {
namespace {

using namespace std::chrono_literals;

constexpr int kManyRanks = 12;
constexpr int kVictim = 5;

/// The parameter tells whether the ranks use shared memory, or else TCP.
class ManyRanks : public ::testing::TestWithParam<bool> {
 protected:
  /// All but the victim go on to a barrier, which must throw these `words` in good time.
  static void expect_to_hear(const std::string& words, std::chrono::milliseconds timeout,
                             const std::function<void(int rank)>& before) {
    const auto heard = shared_with_forks<std::atomic<int>>();
    const auto run = [&](const World& world) {
      world.barrier();
      before(world.rank());
      const auto start = std::chrono::steady_clock::now();
      EXPECT_THAT(refusal<PeerError>([&] { world.barrier(); }), HasSubstr(words));
      EXPECT_LT(std::chrono::steady_clock::now() - start, 20s);
      ++*heard;
    };
    const Forks ranks(kManyRanks, run, {.timeout = timeout, .shared_memory = GetParam()});
    const auto deadline = std::chrono::steady_clock::now() + 60s;
    while (*heard < kManyRanks - 1 && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(10ms);
    ranks.kill_rank(kVictim);
    std::vector<int> expected(kManyRanks);
    expected[kVictim] = 128 + SIGKILL;
    EXPECT_EQ(ranks.wait(), expected);
  }
};

TEST_P(ManyRanks, AllNameOneThatDies) {
  expect_to_hear("lost rank 5,", 100s, [](int rank) {
    if (rank == kVictim) raise(SIGKILL);
  });
}

TEST_P(ManyRanks, NameOneThatDiesWithoutWaitingForItsNeighbours) {
  const auto first_has_heard = shared_with_forks<std::atomic<bool>>();
  const auto run = [&](const World& world) {
    world.barrier();
    if (world.rank() == kVictim) raise(SIGKILL);
    while (world.rank() != 0 && !*first_has_heard) std::this_thread::sleep_for(10ms);
    EXPECT_THAT(refusal<PeerError>([&] { world.barrier(); }), HasSubstr("lost rank 5,"));
    *first_has_heard = true;
  };
  EXPECT_EQ(std::ranges::count(Forks(kManyRanks, run, {.shared_memory = GetParam()}).wait(), 0),
            kManyRanks - 1);
}

TEST_P(ManyRanks, AllNameOneThatStallsOrIsStopped) {
  for (const bool stops : {false, true}) {
    expect_to_hear("s for rank 5,", 3s, [&](int rank) {
      if (rank == kVictim && stops) raise(SIGSTOP);
      if (rank == kVictim) pause();
      // So that the first time-out is that of a rank which does not wait for the victim itself.
      if (rank != 0) std::this_thread::sleep_for(500ms);
    });
  }
}

TEST_P(ManyRanks, AllNameOneThatMakesAnotherCall) {
  const auto run = [](const World& world) {
    const auto call = [&] {
      world.rank() == kVictim ? world.barrier() : static_cast<void>(world.all_reduce(1.0));
    };
    EXPECT_THAT(refusal<PeerError>(call), HasSubstr("rank 5 is at World::barrier"));
    EXPECT_EQ(world.all_reduce(1.0), kManyRanks);
  };
  EXPECT_EQ(Forks(kManyRanks, run, {.shared_memory = GetParam()}).wait(),
            std::vector(kManyRanks, 0));
}

INSTANTIATE_TEST_SUITE_P(Over, ManyRanks, ::testing::Bool(),
                         [](const auto& shares) { return shares.param ? "SharedMemory" : "Tcp"; });

TEST(ARankOverTcp, ConnectsToItsNeighboursAloneForControlAndSmallSums) {
  constexpr int kRanks = 32;
  const int64_t inherited = socket_count();
  const auto run = [&](const World& world) {
    EXPECT_EQ(world.all_reduce(1.0), kRanks);
    EXPECT_TRUE(
        world.all_gather(at::scalar_tensor(world.rank())).equal(at::arange(kRanks, at::kFloat)));
    world.broadcast(at::zeros({9999}), 3);
    // Each of nine neighbours has one for the exchanges, and one for the watch, or two if both have
    // dialled. The last is the listener.
    EXPECT_LE(socket_count() - inherited, 3 * 9 + 1);
    world.barrier();
  };
  EXPECT_EQ(Forks(kRanks, run, {.shared_memory = false}).wait(), std::vector(kRanks, 0));
}

TEST(ARankOverTcp, ClosesTheConnectionsOfAnEngineWithIt) {
  const TemporaryFolder folder;
  const auto run = [&](const World& world) {
    std::optional<int64_t> first;
    for (int round = 0; round < 3; ++round) {
      Mode()
          .engine(seeded<Mlp>(0), {}, {.world = world})
          .save_checkpoint(folder.path() / std::to_string(round));
      world.barrier();
      EXPECT_LE(socket_count(), first.emplace(first.value_or(socket_count() + 1)));
      world.barrier();
    }
  };
  EXPECT_EQ(Forks(2, run, {.shared_memory = false}).wait(), std::vector(2, 0));
}

TEST(RanksInAnyOrderOnTheirMachines, GetRank0sWeightsInEveryShardGroup) {
  const auto run = [](const World& world) {
    const auto model = seeded<Mlp>(world.rank());
    Engine engine = Mode{.stage = 3}.engine(model, {"tessera.shard_size=node"}, {.world = world});
    EXPECT_TRUE(same_weights(engine.state_dict(), *seeded<Mlp>(0), 0));
  };
  EXPECT_EQ(Forks(4, run, {}, {0, 1, 1, 0}).wait(), std::vector(4, 0));
}

TEST(RanksOnUnevenMachines, ReduceAndGatherThroughRelays) {
  const std::vector machines{0, 1, 0, 2, 0, 1, 0};
  const auto run = [](const World& world) {
    const at::Tensor own = at::arange(1001, at::kFloat) * (world.rank() - 2);
    const at::Tensor all = at::outer(at::arange(-2, 5, at::kFloat), at::arange(1001, at::kFloat));
    EXPECT_TRUE(world.all_gather(own).equal(all));
    for (const auto& [op, expected] :
         {std::pair(ReduceOp::sum, all.sum(0)), std::pair(ReduceOp::mean, all.mean(0)),
          std::pair(ReduceOp::min, all.amin(0)), std::pair(ReduceOp::max, all.amax(0))}) {
      const at::Tensor values = own.clone();
      world.all_reduce(values, op);
      EXPECT_TRUE(values.equal(expected));
    }
    EXPECT_THAT(refusal([&] {
                  Mode{.stage = 1}.engine(seeded<Mlp>(0), {"tessera.shard_size=node"},
                                          {.world = world});
                }),
                HasSubstr("has 4 ranks and that of rank 1 has 2"));
  };
  EXPECT_EQ(Forks(7, run, {}, machines).wait(), std::vector(7, 0));
}

}  // namespace
}  // namespace tessera::testing
