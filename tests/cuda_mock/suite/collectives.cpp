#include "tests/cuda_mock/suite/cases.h"

namespace tessera::testing {
namespace {

const Case kCollectives("collectives", [](const std::string& /*argument*/) {
  Learner learner(config_for(0));
  learner.train(2);
  at::Tensor loss = learner.loss();
  report_phase("backward", [&] { learner.engine.backward(loss); });
  report_phase("update", [&] { learner.engine.step(); });

  const World& world = learner.engine.world();
  report_phase("world", [&] {
    world.all_reduce(learner.batch);
    world.broadcast(learner.batch);
    world.all_gather(learner.batch);
  });

  SyncBatchNorm norm(torch::nn::BatchNormOptions(64), world);
  norm->to(learner.engine.device());
  const at::Tensor input = learner.batch.clone().requires_grad_();
  report_phase("norm", [&] { norm(input).sum().backward(); });
});

}  // namespace
}  // namespace tessera::testing
