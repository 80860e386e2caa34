#include "integrations/trainer/run_logs.h"

#include <c10/util/StringUtil.h>

namespace tessera::trainer {

void RunLogs::lock() {
  if (folder_) lock_.emplace(*folder_);
}

void RunLogs::require_no_checkpoint() const {
  if (folder_) folder_->require_no_checkpoint();
}

void RunLogs::take_over(std::optional<int64_t> resumed_step) {
  if (!folder_ || taken_over_) return;
  std::optional<RunFolder::Lock> meanwhile;
  if (!lock_) meanwhile.emplace(*folder_);
  if (const auto earlier = folder_->rewind(resumed_step)) {
    log_(LogLevel::notice,
         c10::str("the logs of ",
                  resumed_step ? c10::str("the steps after ", *resumed_step) : "an earlier run",
                  " are now in ", earlier->string()));
  }
  taken_over_ = true;
}

std::optional<JsonLines> RunLogs::open_steps(const Engine& engine,
                                             const TrainerArguments& arguments) const {
  if (!folder_) return {};
  folder_->describe(engine.config(), arguments);
  JsonLines::cut(folder_->metrics(), engine.global_steps());
  return JsonLines(folder_->metrics());
}

void RunLogs::drop_evaluations_from(int64_t step) const {
  if (folder_) JsonLines::cut(folder_->evaluations(), step - 1);
}

void RunLogs::write_evaluation(int64_t step, const Metrics& metrics) const {
  if (folder_) JsonLines(folder_->evaluations()).write(step, metrics);
}

}  // namespace tessera::trainer
