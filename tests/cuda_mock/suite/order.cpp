// Other collectives beside those of an overlapped update. mock_test.py slows rank 1's update, and
// compares the order in which the ranks have launched theirs.

#define USE_C10D_NCCL
#include <tessera/sync_batch_norm.h>

#include <chrono>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "tests/cuda_mock/suite/cases.h"

namespace tessera::testing {
namespace {

/// Rank 0's worker has ended by then, and rank 1's has not.
void let_the_ranks_drift() { std::this_thread::sleep_for(std::chrono::milliseconds(10)); }

ncclComm_t connect_directly(const World& world) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  world.broadcast(at::from_blob(&id, {sizeof(id)}, at::kByte));
  ncclComm_t communicator = nullptr;
  ncclCommInitRank(&communicator, world.size(), id, world.rank());
  return communicator;
}

const Case kOrder("order", [](const std::string& folder) {
  const World world = World::from_environment();
  const auto broadcast = [&](void* data, size_t bytes) {
    world.broadcast(at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte));
  };
  const World second = World::from_broadcast(world.rank(), world.size(), broadcast);
  const Learner gives_it_a_gpu(config_for(0), {.world = second, .log = Learner::only_warnings});
  Learner learner(overlapped(2));
  const at::Tensor values = learner.batch.clone();

  const auto group = c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::FileStore>(folder + "/store", world.size()), world.rank(),
      world.size());
  const auto through_libtorch = [&] {
    std::vector<at::Tensor> tensors{values};
    group->allreduce(tensors)->wait();
  };
  through_libtorch();  // It connects at first.
  ncclComm_t own = connect_directly(world);
  const auto directly = [&] {
    ncclAllReduce(values.data_ptr(), values.data_ptr(), 7, ncclFloat, ncclSum, own, nullptr);
  };
  SyncBatchNorm norm(64);
  norm->to(values.device());

  const std::vector<std::function<void()>> others = {
      [&] { world.all_reduce(values); }, [&] { second.all_reduce(values); }, through_libtorch,
      [&] { learner.engine.forward([&] { norm(values); }); },
      [&] {
        learner.engine.wait_for_update();
        directly();
      }};
  for (const bool rank_0_evaluates : {false, true}) {
    for (const auto& other : others) {
      learner.train(1);
      let_the_ranks_drift();
      if (rank_0_evaluates && world.rank() == 0) {
        const torch::NoGradGuard no_grad;
        learner.loss();
      }
      other();
    }
  }

  const World third = World::from_broadcast(world.rank(), world.size(), broadcast);
  learner.train(1);
  let_the_ranks_drift();
  const Learner connects(config_for(0), {.world = third, .log = Learner::only_warnings});

  // At stage 3 a program has not asked for the overlap, so even its own calls of NCCL are safe.
  Learner sharded(overlapped(3));
  sharded.train(1);
  for (int step = 0; step < 2; ++step) {
    sharded.engine.backward(sharded.engine.forward([&] {
      at::Tensor x = sharded.batch;
      for (torch::nn::AnyModule& layer : *sharded.model) {
        x = layer.forward(x);
        let_the_ranks_drift();
        directly();
      }
      return x.sum();
    }));
    sharded.engine.step();
  }
  group->abort();
  ncclCommAbort(own);
});

}  // namespace
}  // namespace tessera::testing
