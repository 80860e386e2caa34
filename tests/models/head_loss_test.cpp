#include "integrations/models/head_loss.h"

#include <tessera/language_model.h>

#include "tests/engine/harness/reference.h"
#include "tests/modules/counted_memory.h"

namespace tessera::testing {
namespace {

/// Its 1,000 tokens make eight chunks.
struct Head : Net {
  static constexpr int64_t kTokens = 1000;
  static constexpr int64_t kVocab = 300;

  explicit Head(bool chunks) : in_chunks(chunks) {
    body = register_parameter("body", 0.5 * torch::randn({8, 8}));
    weight = register_parameter("weight", 0.5 * torch::randn({kVocab, 8}));
  }

  at::Tensor loss(const Batch& batch) override {
    const at::Tensor hidden = batch.normal({kTokens, 8}).mm(body);
    at::Tensor targets = batch.tokens(kVocab, {kTokens});
    targets = targets.masked_fill(targets.remainder(4) == 0, kIgnoredTarget);
    if (in_chunks) return models::head_loss(hidden, weight, targets, /*chunk_logits=*/1);
    return torch::cross_entropy_loss(torch::linear(hidden, weight).to(at::kFloat), targets);
  }

  at::Tensor gradient(const at::Tensor& of) const {
    return torch::cat(torch::autograd::grad({of * 48}, {body, weight})).to(at::kFloat) / 48;
  }

  bool in_chunks;
  at::Tensor body, weight;
};

TEST(TheLossInChunks, IsNearlyAsExactAsWholeLogitsInEveryPrecision) {
  const auto exact = seeded<Head>(0, false);
  const at::Tensor expected = exact->gradient(exact->loss({}));
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const auto error_of = [&](bool in_chunks) {
      const auto model = seeded<Head>(0, in_chunks);
      model->to(dtype);
      const at::Tensor loss = model->loss({.dtype = dtype});
      EXPECT_TRUE(near(loss, exact->loss({}), dtype == at::kFloat ? 1e-5 : 1e-2));
      return (model->gradient(loss) - expected).norm().item<double>();
    };
    EXPECT_LE(error_of(true), (2 * error_of(false)) + 1e-6) << dtype;
  }
}

TEST(TheLossInChunks, HoldsLessThanTheLogits) {
  const auto model = seeded<Head>(0, true);
  const CountedMemory memory;
  model->gradient(model->loss({}));
  EXPECT_LT(memory.peak(), 4 * Head::kTokens * Head::kVocab / 2);
}

TEST(TheLossInChunks, TakesASecondBackwardButHasNoSecondDerivative) {
  const auto model = seeded<Head>(0, true);
  const at::Tensor loss = model->loss({});
  (3 * loss).backward({}, /*retain_graph=*/true);
  EXPECT_TRUE(near(model->gradient(loss), model->gradient(model->loss({})), 0));
  EXPECT_THAT(refusal([&] { model->loss({}).backward({}, true, /*create_graph=*/true); }),
              HasSubstr("no second derivative"));
}

TEST(TheLossInChunks, TrainsAtEveryStageAndUnderLossScalingAndAutocast) {
  const auto norm_under = [](const Mode& mode, bool in_chunks,
                             const std::vector<std::string>& settings) {
    const auto model = seeded<Head>(0, in_chunks);
    Engine engine = mode.engine(model, settings);
    return train(engine, *model, 2).back();
  };
  for_each_stage_and_offload([&](const Mode& mode) {
    const auto model = seeded<Head>(0, true);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Head>(0, false));
    expect_parity(engine, *model, reference, 2);
  });
  for (const char* setting : {"fp16={enabled: true, initial_scale_power: 8}",
                              "torch_autocast={enabled: true, dtype: 'bfloat16'}"}) {
    EXPECT_NEAR(norm_under({.stage = 3}, true, {setting}) / norm_under({}, false, {setting}), 1,
                1e-2)
        << setting;
  }
}

}  // namespace
}  // namespace tessera::testing
