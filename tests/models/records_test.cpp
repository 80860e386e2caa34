#include <tessera/token_dataset.h>
#include <tessera/trainer.h>

#include "tests/models/tiny.h"
#include "tests/models/token_bytes.h"

namespace tessera::testing {
namespace {

/// The oracle: whole logits, and LibTorch's own loss.
at::Tensor summed_loss(LanguageModel& model, const at::Tensor& tokens, const at::Tensor& targets) {
  return torch::cross_entropy_loss(model.forward(tokens).flatten(0, 1).to(at::kFloat),
                                   targets.flatten(), {}, at::Reduction::Sum);
}

at::Tensor gradient_of(const at::Tensor& loss, const LanguageModel& model) {
  std::vector<at::Tensor> trained = model.parameters();
  std::erase_if(trained, [](const at::Tensor& each) { return !each.requires_grad(); });
  std::vector<at::Tensor> gradients = torch::autograd::grad({loss}, trained);
  for (at::Tensor& each : gradients) each = each.flatten();
  return torch::cat(gradients).to(at::kFloat);
}

/// Two sequences of 16.
struct Packed {
  Packed() {
    std::vector<at::Tensor> ranges;
    ranges.reserve(kLengths.size());
    for (const int64_t length : kLengths) ranges.push_back(torch::arange(length));
    batch.positions = torch::cat(ranges).view({2, 16});
  }

  at::Tensor one_by_one(LanguageModel& model) const {
    const auto tokens = batch.tokens.view({1, -1}).split_with_sizes(kLengths, 1);
    const auto targets = batch.targets.view({1, -1}).split_with_sizes(kLengths, 1);
    at::Tensor sum = torch::zeros({});
    for (size_t i = 0; i < tokens.size(); ++i)
      sum = sum + summed_loss(model, tokens[i], targets[i]);
    return sum / batch.weight();
  }

  static constexpr std::array<int64_t, 6> kLengths = {2, 9, 5, 1, 7, 8};
  TokenBatch batch{some_tokens(2, 16),
                   some_tokens(2, 16, 1).masked_fill(some_tokens(2, 16, 2) < 6, kIgnoredTarget)};
};

TEST(PackedRecords, GiveTheLossAndGradientOfEachAlone) {
  const Packed packed;
  const std::vector<std::pair<const char*, std::vector<std::string>>> models = {
      {kTinyGpt2, {}},
      {kTinyLlama, {}},
      {kTinyLlama, {"model_type=qwen3", "tie_word_embeddings=true"}},
      {kTinyLlama, {"model_type=ministral", "sliding_window=3"}}};
  for (const auto& [base, settings] : models) {
    const TinyFolder tiny(base, settings);
    SCOPED_TRACE(tiny.config.to_json());
    const auto model =
        from_pretrained(tiny.path(), {.recompute = CheckpointOptions{}, .deferred = false});
    const at::Tensor ours = model->loss(packed.batch);
    const at::Tensor theirs = packed.one_by_one(*model);
    EXPECT_TRUE(near(ours, theirs));
    EXPECT_TRUE(near(gradient_of(ours, *model), gradient_of(theirs, *model)));
    EXPECT_FALSE(near(model->loss(packed.batch.tokens, packed.batch.targets), theirs, 1e-3));
  }
}

TEST(PackedRecords, TrainAlikeAtEveryStageEvenIfARankHasNoTarget) {
  const TinyFolder tiny(kTinyLlama, {"tie_word_embeddings=true"});
  const Packed packed;
  const auto plain = tiny.plain();
  const double norm = gradient_of(packed.one_by_one(*plain), *plain).norm().item<double>();
  for_each_stage_and_offload([&](const Mode& mode) {
    const auto model = from_pretrained(tiny.path());
    Engine engine = mode.engine(model);
    TokenBatch batch = packed.batch;
    if (rank() > 0) batch.targets = torch::full_like(batch.targets, kIgnoredTarget);
    engine.backward(engine.forward([&] { return model->loss(batch); }), {.weight = batch.weight()});
    engine.step();
    EXPECT_NEAR(engine.get_global_grad_norm() / norm, 1, 1e-5);
  });
}

TEST(PackedRecords, NeedPositionsThatCountUp) {
  const TinyFolder tiny(kTinyGpt2);
  TokenBatch batch = Packed().batch;
  batch.positions[1][0] = 5;
  EXPECT_THAT(refusal([&] { tiny.plain()->loss(batch); }), HasSubstr("has 5 at index 16"));
}

TEST(TheDatasets, GiveTheSameLossOverAFileOfRecords) {
  const TinyFolder tiny(kTinyLlama);
  const at::Tensor ids = some_tokens(1, 30).to(at::kInt);
  const auto path = tiny.path() / "records.tokens";
  std::ofstream(path) << test::token_bytes(19, {ids.data_ptr<int>(), ids.data_ptr<int>() + 30},
                                           {{4, 13, 19, 22, 30}});
  const auto model = tiny.plain();
  const auto in_rows = [&](const at::Tensor& tokens, const at::Tensor& targets) {
    return Score{.loss = model->loss(tokens, targets),
                 .weight = TokenBatch{tokens, targets}.weight()};
  };
  const auto packed = [&](const TokenBatch& batch) {
    return Score{.loss = model->loss(batch), .weight = batch.weight()};
  };
  Trainer trainer(model, {},
                  {.engine = {.device = at::kCPU, .log = [](LogLevel, std::string_view) {}}});
  EXPECT_EQ(TokenDataset(path, 16).size(), 5);
  EXPECT_EQ(PackedDataset(path, 16).size(), 2);
  EXPECT_NEAR(trainer.evaluate(Task(PackedDataset(path, 16), packed))["loss"],
              trainer.evaluate(Task(TokenDataset(path, 16), in_rows))["loss"], 1e-5);
}

TEST(TheLoss, TakesAnAdapterOnTheHead) {
  const TinyFolder tiny(kTinyLlama);
  const auto model = from_pretrained(
      tiny.path(), {.lora = LoraOptions{.targets = {"lm_head", "v_proj"}}, .deferred = false});
  for (const at::Tensor& each : model->parameters()) {
    if (each.requires_grad()) each.data().normal_(0, 0.2);
  }
  const Packed packed;
  const at::Tensor expected = gradient_of(packed.one_by_one(*model), *model);
  EXPECT_TRUE(near(gradient_of(model->loss(packed.batch), *model), expected));
}

}  // namespace
}  // namespace tessera::testing
