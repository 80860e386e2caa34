#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tessera/trainer.h"

namespace tessera::trainer {

/// Scores every sample of a task once, without gradients. It writes no log and calls no callback.
class Evaluator {
 public:
  /// `batch_size` is that of one rank, and by default the engine's micro-batch.
  Evaluator(const ModulePtr& model, const std::vector<NamedModule>& other_modules, World world,
            std::optional<int64_t> batch_size);

  /// Collective. The modules are in evaluation mode meanwhile. Returns "loss" beside the task's own
  /// metrics.
  Metrics evaluate(Engine& engine, const Task& task) const;

 private:
  std::vector<ModulePtr> modules_;
  World world_;
  std::optional<int64_t> batch_size_;
};

}  // namespace tessera::trainer
