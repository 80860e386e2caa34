#pragma once

#include <functional>
#include <optional>

#include "integrations/trainer/run_arguments.h"
#include "tessera/engine.h"
#include "tessera/log.h"

namespace tessera::trainer {

/// Owns a run's engine. It is made at its first use, since a Trainer's constructor cannot call the
/// overrides of a derived class.
class LazyEngine {
 public:
  /// Each is called only if neither the config nor the options name one, and may return `{}`.
  struct Factories {
    std::function<OptimizerSource()> optimizer;
    std::function<SchedulerSource(torch::optim::Optimizer&)> scheduler;
  };

  /// `options`, `arguments` and `log` must outlive it.
  LazyEngine(ModulePtr model, const EngineOptions& options, const RunArguments& arguments,
             Factories factories, const LogSink& log);

  /// Collective. Makes the engine and then its scheduler, as far as that is not done, so it may be
  /// called again after it has thrown.
  Engine& initialize();
  /// Null until the engine is made. It may still lack its scheduler.
  Engine* get() { return engine_ ? &*engine_ : nullptr; }

 private:
  void create_engine();

  ModulePtr model_;
  const EngineOptions& options_;
  const RunArguments& arguments_;
  Factories factories_;
  const LogSink& log_;
  std::optional<Engine> engine_;
  bool awaits_scheduler_ = false;
};

}  // namespace tessera::trainer
