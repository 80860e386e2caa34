// The ways in which a process that trains on a GPU may end.

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <thread>

#include "tests/cuda_mock/suite/cases.h"

namespace tessera::testing {
namespace {

Config offloaded() {
  return config_for(3)
      .set("zero_optimization.offload_optimizer.device", "cpu")
      .set("zero_optimization.offload_optimizer.pin_memory", true);
}

const Case kLoop("loop", [](const std::string& /*argument*/) { Learner(config_for(2)).train(3); });

// These are destroyed after the driver has gone.
std::optional<World> global_world;
std::optional<Learner> global_learner;

const Case kGlobals("globals", [](const std::string& /*argument*/) {
  global_world = World::from_environment();
  global_learner.emplace(offloaded()).train(3);
  // This one is destroyed before the driver goes, but after LibTorch's thread-local variables.
  static Learner static_learner(offloaded());
  static_learner.train(1);

  const pid_t child = fork();
  if (child == 0) std::exit(0);
  int status = -1;
  waitpid(child, &status, 0);
  require(status == 0, "a forked child exits with 0");
  global_learner->train(1);
});

const Case kOwnWorlds("own_worlds", [](const std::string& /*argument*/) {
  const World all = World::from_environment();
  const auto broadcast = [&](void* data, size_t bytes) {
    all.broadcast(at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte));
  };
  const auto options = [&] {
    return EngineOptions{.world = World::from_broadcast(all.rank(), all.size(), broadcast),
                         .log = Learner::only_warnings};
  };
  Learner(config_for(1), options()).train(1);
  global_learner.emplace(config_for(3), options()).train(1);
});

const Case kOutlive("outlive", [](const std::string& /*argument*/) {
  Learner learner(config_for(2));
  learner.train(3);
  const World& world = learner.engine.world();
  const int first = world.all_gather(at::scalar_tensor(getpid(), at::kInt))[0].item<int>();
  if (world.rank() == 0) return;
  // Until rank 0 has been reaped, and for longer than a poll of its store would take.
  while (kill(first, 0) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::this_thread::sleep_for(std::chrono::milliseconds(1500));
});

/// Rank 1 leaves in the middle of a pass, with gathers under way.
const Case kLeave("leave", [](const std::string& how) {
  Learner& learner = global_learner.emplace(offloaded());
  learner.train(3);
  const auto leave = [&] {
    if (learner.engine.rank() != 1) return;
    if (how == "kill") raise(SIGKILL);
    std::exit(0);
  };
  learner.engine.forward([&] {
    learner.model->at<torch::nn::LinearImpl>(0).forward(learner.batch);
    leave();
  });
});

/// Rank 1's update is slow, and is still pending when its process ends.
const Case kPending("pending", [](const std::string& how) {
  Learner& learner = global_learner.emplace(overlapped(2));
  learner.train(2);
  if (how == "exit") return;
  std::this_thread::sleep_for(std::chrono::milliseconds(learner.engine.rank() == 1 ? 50 : 1000));
  if (learner.engine.rank() == 1) raise(SIGKILL);
  learner.model->parameters().back().sum();
});

/// NCCL's kernels stop, as for a lost machine, while the host waits for the GPU.
const Case kCutLink("cut_link", [](const std::string& how) {
  Learner learner(config_for(2));
  learner.train(1);
  if (how == "silent") World::from_environment({.timeout = std::chrono::seconds(2)});
  if (learner.engine.rank() == 0) call_mock("mock_cut_link", how == "noticed");
  if (learner.engine.rank() == 1) World::from_environment({.timeout = std::chrono::minutes(1)});
  learner.train(1);
});

}  // namespace
}  // namespace tessera::testing
