// Parity on a small model of odd shapes, which no unit, shard or vector divides evenly.

#include "tests/engine/harness/optimizers.h"
#include "tests/multi_gpu/fixture.h"

namespace tessera::testing {
namespace {

/// For the reference: its weights are on the CPU, but its gradients come from `device`, whose
/// products round differently.
struct ComputedOn : Oddities {
  explicit ComputedOn(at::Device where) : device(where) {}

  at::Tensor loss(const Batch& batch) override {
    const std::vector<at::Tensor> own = distinct_parameters();
    const std::vector<at::Tensor> remote = twin.distinct_parameters();
    for (size_t i = 0; i < own.size(); ++i) remote[i].set_data(own[i].detach().to(device));
    twin.zero_grad();
    twin.loss({batch.step, batch.slot, batch.rank, device, batch.dtype}).backward();
    at::Tensor same_gradients = at::zeros({});
    for (size_t i = 0; i < own.size(); ++i) {
      if (!remote[i].grad().defined()) continue;
      same_gradients = same_gradients + (own[i].to(at::kFloat) * remote[i].grad().cpu()).sum();
    }
    return same_gradients;
  }

  at::Device device;
  Oddities twin;
};

Modes every_mode(int accumulation, at::ScalarType dtype) {
  return {.offloads = {Offload::none, Offload::cpu, Offload::nvme},
          .places = {place()},
          .accumulations = {accumulation},
          .dtypes = {dtype}};
}

/// Twenty clipped updates, or two in a rehearsal, with the tolerances of `expect_parity_in`.
void expect_parity_on_device(const Mode& mode, std::vector<std::string> settings = {},
                             const OptimizerFactory& optimizer = {}) {
  settings.emplace_back("gradient_clipping=2");
  const auto model = seeded<Oddities>(rank());
  Engine engine = mode.engine(model, settings,
                              optimizer ? EngineOptions{.optimizer = optimizer} : EngineOptions{});
  ASSERT_EQ(engine.device(), mode.device());
  const auto plain = seeded<Oddities>(0);
  Reference reference(plain, mode.accumulation, optimizer ? optimizer(one_group(*plain)) : nullptr);
  reference.clipping = 2;
  reference.compute_with(seeded<ComputedOn>(0, mode.device()), mode.dtype, /*loss_scale=*/1);
  expect_parity(engine, *model, reference, sized(20, 2), mode.dtype == at::kFloat ? 1e-5 : 1e-3);
}

TEST_F(Gpu, OddShapesMatchInFp32) {
  for (const int accumulation : {1, 2}) {
    for_each(every_mode(accumulation, at::kFloat),
             [](const Mode& mode) { expect_parity_on_device(mode); });
  }
}

TEST_F(Gpu, OddShapesMatchInBf16) {
  for_each(every_mode(2, at::kBFloat16), [](const Mode& mode) { expect_parity_on_device(mode); });
}

TEST_F(Gpu, OddShapesMatchWithPartOfTheStateOffloaded) {
  for_each({.stages = {3}, .offloads = {Offload::cpu, Offload::nvme}, .places = {place()}},
           [](const Mode& mode) {
             expect_parity_on_device(mode, {"zero_optimization.offload_optimizer.ratio=0.05"});
             expect_parity_on_device(mode, {"zero_optimization.offload_optimizer=null"});
             expect_parity_on_device(mode, {"zero_optimization.offload_param=null"});
           });
}

TEST_F(Gpu, OddShapesMatchForAnOpaqueOptimizer) {
  for_each(every_mode(1, at::kFloat), [](const Mode& mode) {
    expect_parity_on_device(
        mode, {}, [](const Groups& groups) { return std::make_shared<Ranger>(groups, 1e-3); });
  });
}

}  // namespace
}  // namespace tessera::testing
