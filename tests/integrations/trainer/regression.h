#pragma once

#include <tessera/trainer.h>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {

/// Samples for `Mlp`. Sample i counts i % 4 times in the weighted loss, as if it had so many
/// tokens.
struct Regression : torch::data::Dataset<Regression> {
  explicit Regression(int64_t count)
      : inputs(Batch{}.normal({count, 7})), targets(Batch{}.normal({count, 3}, /*salt=*/1)) {
    inputs.select(1, 0).copy_(torch::arange(count) % 4);
  }

  torch::data::Example<> get(size_t index) override {
    return {inputs[static_cast<int64_t>(index)], targets[static_cast<int64_t>(index)]};
  }
  std::optional<size_t> size() const override { return inputs.size(0); }

  static Score weighted(Mlp& model, const at::Tensor& x, const at::Tensor& y) {
    const at::Tensor tokens = x.select(1, 0);
    const at::Tensor errors = (model.forward(x) - y).square().mean(1);
    return {.loss = (errors * tokens).sum() / tokens.sum(), .weight = tokens.sum().item<double>()};
  }
  Task task(const std::shared_ptr<Mlp>& model) const {
    return {*this,
            [model](const at::Tensor& x, const at::Tensor& y) { return weighted(*model, x, y); }};
  }

  at::Tensor inputs, targets;
};

/// The oracle: the steps of one process, each on its whole global batch. Returns their losses.
inline std::vector<double> train_plainly(
    Mlp& model, torch::optim::Optimizer& optimizer, const Regression& data, int64_t batch,
    int64_t epochs, const std::function<void()>& after_update = [] {}) {
  DistributedSampler order(*data.size(), World::single_process());
  std::vector<double> losses;
  for (int64_t epoch = 0; epoch < epochs; ++epoch) {
    order.reset();
    while (const auto indices = order.next(batch)) {
      const at::Tensor rows = torch::tensor(std::vector<int64_t>(indices->begin(), indices->end()));
      const Score score =
          Regression::weighted(model, data.inputs.index({rows}), data.targets.index({rows}));
      losses.push_back(score.loss.item<double>());
      if (score.weight == 0) continue;
      optimizer.zero_grad();
      score.loss.backward();
      optimizer.step();
      after_update();
    }
  }
  return losses;
}

/// Keeps what a Trainer reports.
struct Recorder : TrainerCallback {
  void on_train_begin(Trainer& /*trainer*/) override { events += "begin"; }
  void on_step(Trainer& trainer, const StepReport& report) override {
    events += " " + std::to_string(report.step);
    losses.push_back(report.loss);
    rates.push_back(report.lr);
    if (after_step) after_step(trainer, report);
  }
  void on_epoch_end(Trainer& /*trainer*/, int64_t epoch) override {
    events += " epoch" + std::to_string(epoch);
  }
  void on_evaluation(Trainer& /*trainer*/, const Metrics& /*metrics*/) override {
    events += " eval";
  }
  void on_save(Trainer& /*trainer*/, const std::filesystem::path& path) override {
    events += " " + path.filename().string();
  }
  void on_train_end(Trainer& /*trainer*/) override { events += " end"; }

  std::function<void(Trainer&, const StepReport&)> after_step;
  std::string events;
  std::vector<double> losses, rates;
};

/// A run of `Mlp` on `Regression`.
struct Lesson {
  explicit Lesson(int64_t samples) : data(samples) {}

  TrainerOptions options(at::Device device = at::kCPU) {
    return {.training = data.task(model),
            .callbacks = {recorder},
            .engine = {.device = device, .log = log.sink()}};
  }

  Regression data;
  std::shared_ptr<Mlp> model = seeded<Mlp>(0);
  std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  Log log;
};

}  // namespace tessera::testing
