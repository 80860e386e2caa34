#include "integrations/trainer/lazy_engine.h"

#include <string>
#include <utility>

namespace tessera::trainer {
namespace {

/// For an `OptimizerSource` or a `SchedulerSource`.
bool is_empty(const auto& source) { return source.index() == 0; }

}  // namespace

LazyEngine::LazyEngine(ModulePtr model, const EngineOptions& options, const RunArguments& arguments,
                       Factories factories, const LogSink& log)
    : model_(std::move(model)),
      options_(options),
      arguments_(arguments),
      factories_(std::move(factories)),
      log_(log) {}

Engine& LazyEngine::initialize() {
  if (!engine_) create_engine();
  if (awaits_scheduler_) {
    const SchedulerSource scheduler = factories_.scheduler(*engine_->optimizer());
    if (!is_empty(scheduler)) engine_->set_scheduler(scheduler);
    awaits_scheduler_ = false;
  }
  return *engine_;
}

void LazyEngine::create_engine() {
  ResolvedArguments resolved = arguments_.resolved();  // A refused attempt changes nothing.
  EngineOptions options = options_;
  const TrainerArguments& given = arguments_.given();
  if (!is_empty(options.optimizer) && (given.learning_rate || given.weight_decay)) {
    resolved.notices.emplace_back(
        "--learning-rate and --weight-decay do not reach the program's optimizer");
  }
  if (!is_empty(options.scheduler) && given.warmup_steps) {
    resolved.notices.emplace_back("--warmup-steps does not reach the program's scheduler");
  }
  if (!resolved.config.contains("optimizer.type")) {
    if (is_empty(options.optimizer)) options.optimizer = factories_.optimizer();
    if (is_empty(options.optimizer)) {
      resolved.supply_optimizer();
    } else {
      resolved.config.assign("optimizer=null");
    }
  }
  for (const std::string& notice : resolved.notices) log_(LogLevel::notice, notice);
  engine_.emplace(Engine::initialize(model_, resolved.config, options));
  awaits_scheduler_ = is_empty(options.scheduler) && !resolved.config.contains("scheduler.type");
}

}  // namespace tessera::trainer
