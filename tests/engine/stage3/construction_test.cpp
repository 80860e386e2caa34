#include "engine/files/safetensors.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

const std::vector<int64_t> kLargeWidths{300, 301, 302, 5};

std::shared_ptr<Mlp> deferred_mlp(uint64_t seed) {
  return build_deferred([&] { return seeded<Mlp>(seed, kLargeWidths); });
}

/// Writes the fp32 parameters of `model`, but for `omitted`.
void write_weights(const std::filesystem::path& path, const Mlp& model,
                   const std::string& omitted = "") {
  std::vector<files::TensorInfo> infos;
  for (const auto& item : model.named_parameters()) {
    if (item.key() != omitted) infos.push_back({item.key(), "F32", item.value().sizes().vec()});
  }
  files::SafetensorsWriter writer(path, infos);
  for (const files::TensorInfo& info : infos) {
    const at::Tensor values = model.named_parameters()[info.name];
    writer.append({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
  }
  writer.finish();
}

TEST(ADeferredModel, GetsTheSameWeightsOnAnyRanksAndStageAndTrains) {
  const StateDict alone =
      Mode().engine(deferred_mlp(0), {}, {.world = World::single_process()}).state_dict();
  EXPECT_NEAR(alone["1.weight"].std().item<double>(), 1 / std::sqrt(3 * 301.0), 1e-3);
  for_each_stage_and_offload([&](const Mode& mode) {
    const auto model = deferred_mlp(rank());
    Engine engine = mode.engine(model);
    EXPECT_TRUE(identical(engine.state_dict(), alone));
    const auto plain = seeded<Mlp>(0, kLargeWidths);
    for (const auto& item : plain->named_parameters()) item.value().data().copy_(alone[item.key()]);
    Reference reference(plain, 1, std::make_shared<torch::optim::SGD>(plain->parameters(), 0.1));
    const auto again = deferred_mlp(0);
    Engine trained = mode.engine(
        again, {}, {.optimizer = std::make_shared<torch::optim::SGD>(again->parameters(), 0.1)});
    expect_parity(trained, *again, reference, 2);
  });
}

TEST(WeightFiles, FillAModelAtEveryStageStraightIntoItsDtype) {
  const TemporaryFolder folder;
  const auto source = seeded<Mlp>(5, kLargeWidths);
  if (rank() == 0) write_weights(folder.path() / "model.safetensors", *source);
  for_each({.dtypes = {at::kFloat, at::kBFloat16}}, [&](const Mode& mode) {
    const auto expected = seeded<Mlp>(5, kLargeWidths);
    expected->to(mode.dtype);
    for (const auto& model : {deferred_mlp(0), seeded<Mlp>(0, kLargeWidths)}) {
      Engine engine = mode.engine(model, {}, {.weights = folder.path()});
      EXPECT_TRUE(same_weights(engine.state_dict(), *expected, 0));
      EXPECT_EQ(engine.memory().of(MemoryKind::masters).peak_bytes, 0);
    }
  });
}

TEST(WeightFiles, ThatDoNotFitAreRefusedOnEveryRankBeforeTheModelChanges) {
  const TemporaryFolder folder;
  write_weights(folder.path() / "short.safetensors", *seeded<Mlp>(5), "1.bias");
  write_weights(folder.path() / "other.safetensors",
                *seeded<Mlp>(5, std::vector<int64_t>{7, 6, 13, 3}));
  const auto model = seeded<Mlp>(0);
  const auto refused = [&](const char* file) {
    return refusal<Error>(
        [&] { Mode{.stage = 3}.engine(model, {}, {.weights = folder.path() / file}); });
  };
  EXPECT_THAT(refused("short.safetensors"),
              HasSubstr("lacks 1 of the model's parameters, such as \"1.bias\""));
  EXPECT_THAT(refused("other.safetensors"),
              HasSubstr("\"0.weight\" in the shape [6, 7] and the model in [5, 7]"));
  EXPECT_THAT(refused("absent.safetensors"), HasSubstr("absent.safetensors"));
  EXPECT_TRUE(near(model->loss({}), seeded<Mlp>(0)->loss({}), 0));
}

}  // namespace
}  // namespace tessera::testing
