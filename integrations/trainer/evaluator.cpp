#include "integrations/trainer/evaluator.h"

#include <ATen/core/grad_mode.h>
#include <torch/nn/module.h>

#include <memory>
#include <utility>

#include "integrations/trainer/loss_autocast.h"
#include "integrations/trainer/metric_accumulator.h"

namespace tessera::trainer {
namespace {

/// Puts modules into evaluation mode, and each back into its own afterwards.
class EvaluationMode {
 public:
  explicit EvaluationMode(const std::vector<ModulePtr>& roots) {
    for (const ModulePtr& root : roots) {
      for (const auto& module : root->modules()) modes_.emplace_back(module, module->is_training());
    }
    for (const ModulePtr& root : roots) root->eval();
  }
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode() {
    // Parents come first, and pass their mode on.
    for (const auto& [module, training] : modes_) {
      if (module->is_training() != training) module->train(training);
    }
  }

 private:
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes_;
};

}  // namespace

Evaluator::Evaluator(const ModulePtr& model, const std::vector<NamedModule>& other_modules,
                     World world, std::optional<int64_t> batch_size)
    : modules_{model}, world_(std::move(world)), batch_size_(batch_size) {
  for (const NamedModule& each : other_modules) modules_.push_back(each.module);
}

Metrics Evaluator::evaluate(Engine& engine, const Task& task) const {
  const EvaluationMode mode(modules_);
  const at::NoGradGuard no_grad;
  const LossAutocast autocast(engine.dtype());
  DistributedSampler batches(task.size(), world_, {.shuffle = false});
  const int64_t size = batch_size_.value_or(engine.train_micro_batch_size_per_gpu());
  MetricAccumulator accumulator;
  while (const std::optional<Task::Indices> indices = batches.next(size)) {
    accumulator.add(task.run(engine, *indices), batches.advance());
  }
  MetricAccumulator::Totals totals = accumulator.all_reduce(
      world_, c10::str("the end of an evaluation of ", task.size(), " samples"));
  totals.metrics["loss"] = totals.loss;
  return totals.metrics;
}

}  // namespace tessera::trainer
