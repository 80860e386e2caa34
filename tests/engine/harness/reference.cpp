#include "tests/engine/harness/reference.h"

namespace tessera::testing {

torch::optim::AdamWOptions gentle_adamw() {
  return torch::optim::AdamWOptions(1e-3).eps(1e-6).weight_decay(0.01);
}

Reference::Reference(std::shared_ptr<Net> net, int accumulation, OptimizerPtr given)
    : model(std::move(net)), optimizer(std::move(given)), accumulation_(accumulation) {
  if (optimizer) return;
  optimizer = std::make_shared<torch::optim::AdamW>(model->distinct_parameters(), gentle_adamw());
}

void Reference::compute_with(std::shared_ptr<Net> copy, at::ScalarType dtype, double loss_scale) {
  copy_ = std::move(copy);
  dtype_ = dtype;
  loss_scale_ = loss_scale;
  // As in DeepSpeed, the masters start from the rounded weights.
  for (const at::Tensor& master : model->parameters()) master.data().copy_(master.to(dtype));
}

void Reference::accumulate(int64_t step) {
  model->zero_grad();
  const int slots = world_size() * accumulation_;
  for (int slot = 0; slot < slots; ++slot) {
    const Batch batch{step, slot, slot / accumulation_, at::kCPU,
                      copy_ ? dtype_ : model->parameters().front().scalar_type()};
    if (!copy_) {
      (model->loss(batch) / slots).backward();
      continue;
    }
    const std::vector<at::Tensor> masters = model->distinct_parameters();
    const std::vector<at::Tensor> weights = copy_->distinct_parameters();
    for (size_t i = 0; i < masters.size(); ++i) weights[i].set_data(masters[i].detach().to(dtype_));
    copy_->zero_grad();
    (copy_->loss(batch) * loss_scale_).backward();
    for (size_t i = 0; i < masters.size(); ++i) {
      if (!weights[i].grad().defined()) continue;
      const at::Tensor term = weights[i].grad().to(at::kFloat) / (loss_scale_ * slots);
      masters[i].mutable_grad() = masters[i].grad().defined() ? masters[i].grad() + term : term;
    }
  }
}

std::vector<double> Reference::train(int64_t steps) {
  std::vector<double> norms;
  for (int64_t i = 0; i < steps; ++i) {
    accumulate(next_step++);
    norms.push_back(torch::nn::utils::clip_grad_norm_(model->distinct_parameters(),
                                                      clipping > 0 ? clipping : 1e30));
    optimizer->step();
    if (after_update) after_update();
  }
  return norms;
}

Batch next_batch(const Engine& engine) {
  const int64_t accumulation = engine.gradient_accumulation_steps();
  const auto slot =
      static_cast<int>(engine.rank() * accumulation + engine.micro_steps() % accumulation);
  return {engine.global_steps(), slot, engine.rank(), engine.device(), engine.dtype()};
}

void run_batch(Engine& engine, Net& model) {
  engine.backward(engine.forward([&] { return model.loss(next_batch(engine)); }));
}

std::vector<double> train(Engine& engine, Net& model, int64_t steps) {
  std::vector<double> norms;
  while (std::ssize(norms) < steps) {
    run_batch(engine, model);
    if (engine.step() != StepResult::accumulating) norms.push_back(engine.get_global_grad_norm());
  }
  return norms;
}

::testing::AssertionResult near(const at::Tensor& actual, const at::Tensor& expected,
                                double tolerance) {
  if (!actual.defined()) return ::testing::AssertionFailure() << "it is undefined";
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure() << c10::str(actual.sizes(), " is not ", expected.sizes());
  }
  if (actual.numel() == 0) return ::testing::AssertionSuccess();
  const auto wide = [](const at::Tensor& tensor) { return tensor.detach().cpu().to(at::kDouble); };
  const auto gap = (wide(actual) - wide(expected)).abs().max().item<double>();
  if (gap <= tolerance) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "it is off by " << gap;
}

::testing::AssertionResult same_weights(const StateDict& actual, const torch::nn::Module& expected,
                                        double tolerance, const std::string& prefix) {
  for (const auto& item : expected.named_parameters()) {
    auto result = near(actual[prefix + item.key()], item.value(), tolerance);
    if (!result) return result << " in " << item.key();
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult identical(const StateDict& actual, const StateDict& expected) {
  if (actual.keys() != expected.keys()) return ::testing::AssertionFailure() << "the names differ";
  for (const auto& item : expected) {
    auto result = near(actual[item.key()], item.value(), 0);
    if (!result) return result << " in " << item.key();
  }
  return ::testing::AssertionSuccess();
}

void expect_parity(Engine& engine, Net& model, Reference& reference, int64_t steps,
                   double tolerance) {
  const std::vector<double> norms = train(engine, model, steps);
  const std::vector<double> expected = reference.train(steps);
  double worst = 0;
  for (size_t i = 0; i < norms.size(); ++i) {
    const double gap = std::abs(norms[i] / expected[i] - 1);
    if (!(gap <= worst)) worst = gap;
  }
  EXPECT_LE(worst, 10 * tolerance) << "in the gradient norm";
  EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model, tolerance));
}

}  // namespace tessera::testing
