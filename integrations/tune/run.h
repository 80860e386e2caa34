#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/monitor/trial_report.h"
#include "integrations/tune/budget.h"

namespace tessera::tune {

enum class Verdict {
  measured,
  pruned,     ///< By the plan, with no run or before it allocated.
  too_large,  ///< It went over the budget, or ran out of memory.
  too_short,  ///< The program ended well, with too few updates.
  failed,
};

struct Outcome {
  Verdict verdict = Verdict::failed;
  std::string cause = {};  ///< A few words, unless it was measured.
  double samples_per_second = 0;
  Bytes peak = {};                 ///< The highest of any rank.
  monitor::TrialUpdate last = {};  ///< Of rank 0.
  std::string output = {};         ///< The end of what the program printed.
  bool refused = false;            ///< A rank exited with the status for refused input.
};

struct RunOptions {
  int ranks = 1;
  std::vector<std::string> command = {};
  Bytes budget = kNoBudget;
  int64_t updates = 5;                                      ///< To be timed, after the first.
  std::chrono::seconds timeout = std::chrono::minutes(10);  ///< Without a report.
  /// Unset, the first that has something to train.
  std::optional<int> engine = {};
};

/// SIGINT or SIGTERM came.
struct Interrupted {
  int signal;
};

/// Is told each engine's plan and whether that engine is the tuned one, and may end the trial.
using PlanSink =
    std::function<std::optional<Outcome>(int engine, bool tuned, const monitor::TrialPlan&)>;

/// Runs one trial, and leaves no process and no file of it. Needs a live `SignalWatch`.
Outcome run_trial(const RunOptions& options, const std::vector<std::string>& overrides,
                  const PlanSink& on_plan = {});

}  // namespace tessera::tune
