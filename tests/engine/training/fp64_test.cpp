#include "tests/engine/every_mode.h"
#include "tests/engine/harness/parity.h"

namespace tessera::testing {
namespace {

/// Its weights use all their bits.
template <class Model>
std::shared_ptr<Model> in_fp64(uint64_t seed) {
  const auto model = seeded<Model>(seed);
  model->to(at::kDouble);
  for (const at::Tensor& each : model->distinct_parameters()) each.data().div_(1.1);
  return model;
}

TEST(Fp64, FollowsOneProcessAtEveryStageAndTier) {
  const auto body = [](const Mode& mode) {
    const auto model = in_fp64<Oddities>(rank());
    Engine engine = mode.engine(model, {"gradient_clipping=2"});
    EXPECT_EQ(engine.dtype(), at::kDouble);
    Reference reference(in_fp64<Oddities>(0), mode.accumulation);
    reference.clipping = 2;
    expect_parity(engine, *model, reference, 5, tolerance_of(at::kDouble));
  };
  for_every_mode(body, /*accumulation=*/2);
}

TEST(Fp64, StaysWholeInCheckpointsExportsAndTheEma) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto model = in_fp64<Mlp>(0);
  Engine engine = Mode{.stage = 3}.engine(model);
  Ema ema(engine, /*decay=*/0);
  train(engine, *model, 2);
  ema.update();
  const StateDict saved = engine.state_dict();
  ema.with_weights([&] { EXPECT_TRUE(identical(engine.state_dict(), saved)); });
  const std::filesystem::path checkpoint = engine.save_checkpoint(folder.path() / "saved");
  engine.save_16bit_model(folder.path() / "whole.safetensors");
  if (rank() == 0) export_weights(checkpoint, folder.path() / "exported.safetensors");
  train(engine, *model, 2);
  EXPECT_EQ(engine.get_optimizer_state("0.weight")["exp_avg"].scalar_type(), at::kDouble);

  const auto other = in_fp64<Mlp>(1);
  Engine resumed = Mode{.stage = 1, .offload = Offload::nvme}.engine(other);
  for (const char* file : {"whole.safetensors", "exported.safetensors"}) {
    train(resumed, *other, 1);
    resumed.load_weights(folder.path() / file);
    EXPECT_TRUE(identical(resumed.state_dict(), saved)) << file;
  }
  resumed.load_checkpoint(folder.path() / "saved");
  train(resumed, *other, 2);
  for (const auto& item : engine.state_dict()) {
    EXPECT_TRUE(near(resumed.get_parameter(item.key()), item.value(), 1e-15));
  }
}

TEST(Fp64, MayStandBesideFp32ButNotBeCastTo16Bits) {
  const auto build = [] {
    const auto model = seeded<Mlp>(0);
    model->layers[2]->to(at::kDouble);
    model->route = [](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      return net.layers[2](net.layers[1](net.layers[0](x.to(at::kFloat))).to(at::kDouble));
    };
    return model;
  };
  for_each_stage_and_offload([&](const Mode& mode) {
    const auto model = build();
    Engine engine = mode.engine(model);
    EXPECT_EQ(engine.dtype(), at::kFloat);
    Reference reference(build());
    expect_parity(engine, *model, reference, 3);
    EXPECT_EQ(engine.get_parameter("1.weight").scalar_type(), at::kFloat);
    EXPECT_EQ(engine.get_parameter("2.weight").scalar_type(), at::kDouble);
  });
  EXPECT_THAT(refusal([&] { Mode{.dtype = at::kBFloat16}.engine(build()); }),
              HasSubstr("\"2.weight\" is Double, and the config asks for 16-bit weights"));
}

}  // namespace
}  // namespace tessera::testing
