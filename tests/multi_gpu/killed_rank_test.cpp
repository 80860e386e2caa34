// A rank that is killed amid its exchanges must not leave the other waiting for its GPU.

#include <chrono>
#include <csignal>

#include "tests/engine/harness/reference.h"
#include "tests/multi_gpu/large_nets.h"

namespace tessera::testing {
namespace {

constexpr std::chrono::seconds kPeerTimeout(15);

const Scenario kRankOneIsKilled("rank_one_is_killed", [](const std::string& /*argument*/) {
  let_ranks_share_gpus(rank(), world_size());
  const auto net = seeded<LanguageNet>(0, gpt_config(), PretrainedOptions{});
  Engine engine = Mode{.stage = 3, .place = place(), .dtype = at::kBFloat16}.engine(
      net, sized(default_units(), std::vector<std::string>()));
  train(engine, *net, 2);
  World::from_environment({.timeout = kPeerTimeout});
  const std::vector<at::Tensor> parameters = net->parameters();
  if (rank() == 1) {
    parameters[parameters.size() / 2].register_hook(
        [](const at::Tensor& /*gradient*/) { std::raise(SIGKILL); });
  }
  const auto start = std::chrono::steady_clock::now();
  EXPECT_THAT(refusal<PeerError>([&] { train(engine, *net, 2); }), HasSubstr("rank 1"));
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
  expect_to_hold({"stage 3", "Seconds until the other rank throws", waited.count(),
                  static_cast<double>(kPeerTimeout.count() + 5)});
});

TEST_F(Gpu, AKilledRankFailsTheOther) {
  if (rank() != 0) return;
  const std::vector<RankOutcome> outcomes = kRankOneIsKilled.run({.timeout = 4 * kPeerTimeout});
  std::fputs(outcomes[0].output.c_str(), stdout);
  EXPECT_FALSE(outcomes[0].stopped) << "the other rank hangs";
  EXPECT_EQ(outcomes[0].exit_code, 0) << "signal " << outcomes[0].signal;
  EXPECT_FALSE(outcomes[1].stopped);
  EXPECT_EQ(outcomes[1].signal, SIGKILL) << outcomes[1].output;
}

}  // namespace
}  // namespace tessera::testing
