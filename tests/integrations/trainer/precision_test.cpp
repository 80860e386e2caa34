// What a Trainer must leave alone when the model computes in 16 bits.

#include "tests/integrations/trainer/regression.h"

namespace tessera::testing {
namespace {

using LossFunction = std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>;

TEST(Targets, KeepTheirDigitsUnderASixteenBitModel) {
  Regression data(5);
  data.targets = data.targets + 1000;
  const double expected = (data.targets - 1000).square().mean().item<double>();
  const auto of_pair = [](const at::Tensor& /*x*/, const at::Tensor& y) {
    return (y.to(at::kFloat) - 1000).square().mean();
  };
  const auto of_example = [&](const torch::data::Example<>& batch) {
    return of_pair(batch.data, batch.target);
  };
  for (const char* setting : {"bf16.enabled=true", "fp16={enabled: true, auto_cast: true}"}) {
    Log log;
    Trainer trainer(seeded<Mlp>(0), {.assignments = {setting}}, {.engine = {.log = log.sink()}});
    for (const Task& task : {Task(data, of_pair), Task(data, of_example)}) {
      EXPECT_NEAR(trainer.evaluate(task).at("loss"), expected, 1e-5) << setting;
    }
  }
}

TEST(Targets, InFp32GoWithASixteenBitOutputInEachOfLibTorchsLosses) {
  const std::map<std::string, LossFunction> losses = {
      {"mse", [](auto& x, auto& y) { return at::mse_loss(x, y); }},
      {"l1", [](auto& x, auto& y) { return at::l1_loss(x, y); }},
      {"huber", [](auto& x, auto& y) { return at::huber_loss(x, y); }},
      {"smooth l1", [](auto& x, auto& y) { return at::smooth_l1_loss(x, y); }},
      {"soft margin", [](auto& x, auto& y) { return at::soft_margin_loss(x, y); }},
      {"bce", [](auto& x, auto& y) { return at::binary_cross_entropy(x.sigmoid(), y); }},
      {"logits", [](auto& x, auto& y) { return at::binary_cross_entropy_with_logits(x, y); }}};
  for (const auto& each : losses) {
    const std::string& name = each.first;
    const LossFunction& loss = each.second;
    SCOPED_TRACE(name);
    Lesson lesson(world_size());
    lesson.data.targets = lesson.data.targets.sigmoid();
    TrainerOptions options = lesson.options();
    options.training = Task(lesson.data, [&](const at::Tensor& x, const at::Tensor& y) {
      const at::Tensor output = lesson.model->forward(x);
      EXPECT_EQ(output.scalar_type(), at::kBFloat16);
      at::Tensor value = loss(output, y);
      if (name != "bce") {  // Its sigmoid is rounded.
        EXPECT_TRUE(near(value, loss(output.to(at::kFloat), y), 1e-6));
      }
      return value;
    });
    const Mode mode{.stage = name == "mse" ? 3 : 0, .dtype = at::kBFloat16};
    Trainer trainer(lesson.model, {.config = mode.config()}, options);
    trainer.train();
    const auto plain = seeded<Mlp>(0);
    const at::Tensor expected = loss(plain->forward(lesson.data.inputs), lesson.data.targets);
    expected.backward();
    const double norm = torch::nn::utils::clip_grad_norm_(plain->parameters(), 1e9);
    // bf16 has 8 bits.
    EXPECT_NEAR(lesson.recorder->losses.at(0) / expected.item<double>(), 1, 0.03);
    EXPECT_NEAR(trainer.engine().get_global_grad_norm() / norm, 1, 0.05);
  }
  const at::Tensor half = torch::full({1}, 0.5);
  EXPECT_EQ(at::soft_margin_loss(half.to(at::kBFloat16), half).scalar_type(), at::kBFloat16)
      << "outside a Trainer, LibTorch is as it was";
}

}  // namespace
}  // namespace tessera::testing
