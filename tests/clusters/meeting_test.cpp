// LibTorch's headers show Gloo only under the macros that LibTorch itself was built with.
#define USE_DISTRIBUTED
#define USE_C10D_GLOO

#include <gmock/gmock.h>
#include <netdb.h>
#include <sched.h>
#include <sys/socket.h>
#include <torch/torch.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <set>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <utility>
#include <vector>

#include "engine/world/world_access.h"
#include "tessera/engine.h"
#include "tessera/error.h"
#include "tests/support/process.h"
#include "tests/support/ranks.h"
#include "zero/comm/message.h"
#include "zero/comm/sockets.h"

namespace tessera::testing {
namespace {

using Gloo = c10d::ProcessGroupGloo;

c10::intrusive_ptr<Gloo> gloo_group() {
  const auto file = TemporaryFolder::shared().path() / "store";
  const auto options = Gloo::Options::create();
  options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  // The ranks are numbered backwards, unlike those of the environment.
  return c10::make_intrusive<Gloo>(c10::make_intrusive<c10d::FileStore>(file, world_size()),
                                   world_size() - 1 - rank(), world_size(), options);
}

void expect_an_update_on_the_mean_gradient(const World& world) {
  const auto model = std::make_shared<torch::nn::Module>();
  const at::Tensor weight = model->register_parameter("weight", at::zeros({5}));
  const Config config = Config::from_string(R"({"train_batch_size": 2, "gradient_clipping": 0,
      "optimizer": {"type": "SGD", "params": {"lr": 1}}, "zero_optimization": {"stage": 2}})");
  Engine engine = Engine::initialize(model, config, {.world = world, .device = at::kCPU});
  engine.backward(engine.forward([&] { return weight.sum() * (world.rank() + 1); }));
  engine.step();
  EXPECT_TRUE(weight.equal(at::full({5}, -1.5)));
}

const Scenario kFromGroup("from_group", [](const std::string& /*argument*/) {
  const c10::intrusive_ptr<Gloo> gloo = gloo_group();
  c10d::ProcessGroup group(c10::make_intrusive<c10d::HashStore>(), gloo->getRank(),
                           gloo->getSize());
  group.setDefaultBackend(c10d::ProcessGroup::GLOO);
  group.setBackend(at::kCPU, c10d::ProcessGroup::GLOO, gloo);
  for (const World& world : {World::from_group(*gloo), World::from_group(group)}) {
    EXPECT_EQ(world.rank(), 1 - rank());
    expect_an_update_on_the_mean_gradient(world);
  }
  std::vector<at::Tensor> ones{at::ones({1})};
  gloo->allreduce(ones)->wait();
  EXPECT_EQ(ones[0].item<int>(), 2);
});

TEST(AGlooGroup, GivesAWorldThatTrainsAndStaysUsable) {
  for (const RankOutcome& outcome : kFromGroup.run()) {
    EXPECT_EQ(outcome.exit_code, 0) << outcome.output;
  }
}

const Scenario kBadAddress("bad_address", [](const std::string& /*argument*/) {
  const c10::intrusive_ptr<Gloo> gloo = gloo_group();
  setenv("MASTER_ADDR", "no such name", 1);
  EXPECT_THAT([&] { World::from_group(*gloo); },
              ::testing::ThrowsMessage<UsageError>(::testing::HasSubstr("set MASTER_ADDR")));
});

TEST(AGlooGroup, WhoseRank0CannotListenIsRefusedOnEveryRank) {
  for (const RankOutcome& outcome : kBadAddress.run()) {
    EXPECT_EQ(outcome.exit_code, 0) << outcome.output;
  }
}

/// What rank 0 tells the others, under this MASTER_ADDR. The broadcast then fails.
std::string announced_host(const char* master) {
  setenv("MASTER_ADDR", master, 1);
  std::string host;
  const auto overhear = [&](void* data, size_t bytes) {
    zero::unpack({static_cast<const char*>(data), bytes}, host);
    throw std::runtime_error("no more");
  };
  EXPECT_THROW(World::from_broadcast(0, 2, overhear), PeerError);
  return host;
}

const Scenario kAnnounce("announce", [](const std::string& /*argument*/) {
  const auto files = descriptor_count();
  EXPECT_EQ(announced_host("127.0.0.1"), "127.0.0.1");
  EXPECT_EQ(descriptor_count(), files);
  // Like another machine's address, this is none of this one's. Unlike one, it leads nowhere else.
  EXPECT_EQ(announced_host("0.0.0.0"), zero::host_name());
});

TEST(ABroadcast, NamesRank0ByMasterAddrOnlyIfThatIsItsOwnMachine) {
  const RankOutcome outcome = kAnnounce.run({.ranks = 1})[0];
  EXPECT_EQ(outcome.exit_code, 0) << outcome.output;
}

/// The addresses at which this process listens.
std::set<std::string> listening_addresses() {
  std::set<std::string> addresses;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int file = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof(listens);
    if (getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    size = sizeof(storage);
    getsockname(file, address, &size);
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    addresses.insert(host.data());
  }
  return addresses;
}

const Scenario kLocalBroadcast("local_broadcast", [](const std::string& argument) {
  const World all = World::from_environment();
  unsetenv("GLOO_SOCKET_IFNAME");
  unsetenv("MASTER_ADDR");
  // This address stands for one on the network.
  if (argument == "late") setenv("MASTER_ADDR", "127.0.0.2", 1);
  const auto expect_loopback = [] {
    EXPECT_THAT(listening_addresses(), ::testing::ElementsAre("127.0.0.1"));
  };
  const World world = World::from_broadcast(rank(), 2, [&](void* data, size_t bytes) {
    expect_loopback();
    all.broadcast(at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte));
    if (argument == "late" && rank() == 1) sleep(4);
  });
  EXPECT_EQ(world.all_reduce(1.0), 2);
  expect_loopback();
});

TEST(ABroadcast, AmongLocalRanksListensOnLoopbackAlone) {
  for (const char* argument : {"prompt", "late"}) {
    for (const RankOutcome& outcome : kLocalBroadcast.run({.argument = argument})) {
      EXPECT_EQ(outcome.exit_code, 0) << argument << ": " << outcome.output;
    }
  }
}

TEST(AWorld, ThatWasMovedFromSaysSo) {
  World world = World::single_process();
  const World taken = std::move(world);
  // NOLINTBEGIN(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  EXPECT_THROW(world.rank(), UsageError);
  EXPECT_THROW(world.all_reduce(1.0), UsageError);
  // NOLINTEND(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
}

const Scenario kBound("bound", [](const std::string& argument) {
  cpu_set_t cores;
  ASSERT_EQ(sched_getaffinity(0, sizeof(cores), &cores), 0);
  const int count = CPU_COUNT(&cores);
  const int place = argument == "apart" ? rank() % count : 0;
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && seen++ != place) CPU_CLR(core, &cores);
  }
  ASSERT_EQ(sched_setaffinity(0, sizeof(cores), &cores), 0);
  const World world = World::from_environment();
  EXPECT_EQ(WorldAccess::ranks(world).sharers_of_cores(), argument == "apart" && count > 1 ? 1 : 2);
});

TEST(BoundRanks, DivideTheirCoresOnlyWithThoseBoundToTheSame) {
  for (const char* argument : {"apart", "together"}) {
    for (const RankOutcome& outcome : kBound.run({.argument = argument})) {
      EXPECT_EQ(outcome.exit_code, 0) << argument << ": " << outcome.output;
    }
  }
}

const Scenario kAbsentRank("absent_rank", [](const std::string& /*argument*/) {
  if (rank() == 0) World::from_environment({.timeout = std::chrono::seconds(2)});
});

TEST(TheRollCall, NamesARankThatNeverComes) {
  EXPECT_THAT(kAbsentRank.run()[0].output, ::testing::HasSubstr("rank 1 has not come"));
}

}  // namespace
}  // namespace tessera::testing
