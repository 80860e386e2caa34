// What the transport promises, over shared memory and over TCP.

#include <gmock/gmock.h>
#include <torch/torch.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <future>
#include <string>
#include <thread>

#include "engine/world/world_access.h"
#include "tessera/error.h"
#include "tests/support/ranks.h"

namespace tessera::testing {
namespace {

/// Longer than a waiting rank takes to look at the clock, and for deaths.
constexpr std::chrono::milliseconds kLateness(400);

void expect_success(const Scenario& scenario, const ScenarioOptions& options) {
  for (const RankOutcome& outcome : scenario.run(options)) {
    EXPECT_EQ(outcome.exit_code, 0) << options.argument << ": " << outcome.output;
  }
}

/// For a while, no other thread of this process notices anything.
void stun_other_threads() {
  std::signal(SIGUSR1, [](int /*signal*/) { sleep(2); });
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const int thread = std::stoi(task.path().filename());
    if (thread != gettid()) tgkill(getpid(), thread, SIGUSR1);
  }
  std::this_thread::sleep_for(kLateness);
}

const Scenario kUnnoticedDeath("unnoticed_death", [](const std::string& /*argument*/) {
  std::signal(SIGPIPE, SIG_DFL);
  const World world = World::from_environment({.shared_memory = false});
  const at::Tensor processes = world.all_gather(at::scalar_tensor(getpid(), at::kInt));
  while (rank() == 1) pause();
  int releases = 0;
  WorldAccess::ranks(world).transport().on_abort([&] { ++releases; });
  stun_other_threads();
  kill(processes[1].item<int>(), SIGKILL);
  std::this_thread::sleep_for(kLateness);
  for (int time = 0; time < 2; ++time) {
    EXPECT_THAT([&] { world.barrier(); },
                ::testing::ThrowsMessage<PeerError>(::testing::HasSubstr("lost rank 1")));
  }
  EXPECT_EQ(releases, 1);
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  EXPECT_FALSE(sigismember(&blocked, SIGPIPE));
});

TEST(AWriteToADeadRank, IsAnErrorAndNoSignal) {
  const RankOutcome outcome = kUnnoticedDeath.run({.stalled = {1}})[0];
  EXPECT_EQ(outcome.exit_code, 0) << "signal " << outcome.signal << ": " << outcome.output;
}

const Scenario kEndlessPatience("endless_patience", [](const std::string& link) {
  EXPECT_THROW(World::from_environment({.timeout = {}}), UsageError);
  const World world = World::from_environment(
      {.timeout = std::chrono::milliseconds::max(), .shared_memory = link == "rings"});
  if (rank() == 1) std::this_thread::sleep_for(kLateness);
  EXPECT_EQ(world.all_reduce(1.0), 2);
});

TEST(ATimeOut, MayBeTheLongestDurationButNotZero) {
  for (const char* link : {"rings", "tcp"}) expect_success(kEndlessPatience, {.argument = link});
}

const Scenario kThreads("threads", [](const std::string& /*argument*/) {
  std::promise<std::string> announcement;
  const auto take_part = [&](int own) {
    const World world = World::from_broadcast(own, 2, [&](void* data, size_t bytes) {
      if (own == 0) return announcement.set_value({static_cast<const char*>(data), bytes});
      std::memcpy(data, announcement.get_future().get().data(), bytes);
    });
    if (own == 1) std::this_thread::sleep_for(kLateness);
    return world.all_reduce(1.0);
  };
  auto other = std::async(std::launch::async, take_part, 1);
  EXPECT_EQ(take_part(0), 2);
  EXPECT_EQ(other.get(), 2);
});

TEST(RanksInOneProcess, DoNotTakeEachOtherForDead) { expect_success(kThreads, {.ranks = 1}); }

}  // namespace
}  // namespace tessera::testing
