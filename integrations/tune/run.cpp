#include "integrations/tune/run.h"

#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <set>
#include <thread>

#include "engine/config/node.h"
#include "engine/files/file.h"
#include "engine/monitor/trial.h"
#include "integrations/launch/launch.h"
#include "integrations/launch/local_ranks.h"
#include "integrations/launch/signal_watch.h"
#include "integrations/scratch_folder.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera::tune {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kPollInterval = std::chrono::milliseconds(20);
constexpr int64_t kOutputBytes = 4000;
/// A trial is stopped when the machine has only one part in so many left of what it had before.
constexpr int64_t kReserveParts = 20;

bool tells_of_exhaustion(const std::string& output) {
  // Of CUDA, LibTorch's CPU allocator, the system, C++, and the engine's own check.
  constexpr std::array<const char*, 5> kSigns = {"out of memory", "can't allocate memory",
                                                 "cannot allocate memory", "bad_alloc",
                                                 "this model and config need"};
  const std::string text = config::lower_case(output);
  return std::ranges::any_of(
      kSigns, [&](const char* sign) { return text.find(sign) != std::string::npos; });
}

class Run {
 public:
  Run(const RunOptions& options, const std::vector<std::string>& overrides, const PlanSink& on_plan)
      : options_(options),
        on_plan_(on_plan),
        engine_(options.engine),
        reader_(scratch_.path(), options.ranks),
        applied_(options.ranks),
        ranks_(options.ranks, options.command,
               {.variables = {{kTrialVariable, scratch_.path()},
                              {kTrialEngineVariable, std::to_string(engine_.value_or(0))},
                              {kTrialOverridesVariable, config::join(overrides, "\n")}},
                .log_path = log_path()}) {
    // Should the kernel have to kill something after all, let it be the trial.
    for (const auto& entry : ranks_.running())
      std::ofstream("/proc/" + std::to_string(entry.second) + "/oom_score_adj") << 1000;
  }

  Outcome finish() {
    while (!over_) {
      std::this_thread::sleep_for(kPollInterval);
      take_signal();
      // In this order, so that nothing that a rank reported before its end is missed.
      const std::map<int, int> ended = ranks_.reap();
      for (const monitor::TrialReport& report : reader_.read()) {
        if (over_) break;
        std::visit([&](const auto& what) { take(report.engine, report.rank, what); }, report.what);
      }
      if (!over_) watch_memory();
      if (!over_) judge(ended);
    }
    outcome_.output = output();
    return outcome_;
  }

 private:
  void take_signal() {
    const int number = SignalWatch::take();
    if (number == 0) return;
    if (number != SIGTSTP) throw Interrupted{number};
    ranks_.suspend();
    renew_deadline();
  }

  void renew_deadline() { deadline_ = Clock::now() + options_.timeout; }

  void take(int engine, int /*rank*/, const monitor::TrialPlan& plan) {
    if (plan.ranks != options_.ranks) {
      throw UsageError("--ranks is " + std::to_string(options_.ranks) +
                       ", but the program's engine has " + std::to_string(plan.ranks) +
                       "; let it take its ranks from the environment");
    }
    renew_deadline();
    pids_.insert(plan.pid);
    // That of any rank will do, and one may fail before rank 0 has reported.
    if (!planned_.insert(engine).second) return;
    if (!engine_ && plan.model.trained > 0) engine_ = engine;
    if (!on_plan_) return;
    if (std::optional<Outcome> early = on_plan_(engine, engine_ == engine, plan)) {
      outcome_ = *std::move(early);
      over_ = true;
    }
  }

  void take(int engine, int rank, const monitor::TrialUpdate& update) {
    outcome_.peak.raise(MemoryTier::device, update.device_bytes);
    outcome_.peak.raise(MemoryTier::host, update.host_bytes);
    outcome_.peak.raise(MemoryTier::nvme, update.nvme_bytes);
    if (engine_ != engine) return;
    renew_deadline();
    if (rank == 0) outcome_.last = update;
    // A skipped update does less, and the first applied one allocates and learns its script.
    if (update.applied && applied_[rank]++ > 0 && rank == 0) {
      rates_.push_back(static_cast<double>(update.samples) / update.seconds);
    }
  }

  void watch_memory() {
    std::set<int64_t> pids = pids_;
    for (const auto& entry : ranks_.running()) pids.insert(entry.second);
    for (const int64_t pid : pids)
      outcome_.peak.raise(MemoryTier::host, offload::peak_resident_bytes(pid));
    if (const std::string cause = excess(outcome_.peak, options_.budget); !cause.empty()) {
      end(Verdict::too_large, cause);
    } else if (offload::available_host_bytes() < reserve_bytes_) {
      end(Verdict::too_large, "the machine ran short of memory");
    }
  }

  void judge(const std::map<int, int>& ended) {
    if (std::ranges::min(applied_) > options_.updates) return measure();
    for (const auto& [rank, status] : ended) {
      if (status == 0) continue;
      const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
      if (killed || tells_of_exhaustion(output())) {
        return end(Verdict::too_large, killed ? "killed, perhaps for memory" : "out of memory");
      }
      outcome_.refused = WIFEXITED(status) && WEXITSTATUS(status) == kExitRefused;
      end(Verdict::failed, "rank " + std::to_string(rank) + " " + describe_end(status));
    }
    if (over_) return;
    if (ranks_.running().empty()) {
      if (!rates_.empty()) return measure();
      end(Verdict::too_short,
          applied_[0] == 0 ? "ended without an update" : "ended after one update");
    } else if (Clock::now() > deadline_) {
      end(Verdict::failed, "no progress in " + std::to_string(options_.timeout.count()) + " s");
    }
  }

  void measure() {
    std::ranges::sort(rates_);
    outcome_.samples_per_second = rates_[rates_.size() / 2];
    end(Verdict::measured, "");
  }

  void end(Verdict verdict, const std::string& cause) {
    outcome_.verdict = verdict;
    outcome_.cause = cause;
    over_ = true;
  }

  std::filesystem::path log_path() const { return scratch_.path() / "output"; }

  std::string output() const {
    const files::InputFile file(log_path());
    const int64_t bytes = std::min(file.size(), kOutputBytes);
    return file.read_text(file.size() - bytes, bytes);
  }

  const RunOptions& options_;
  const PlanSink& on_plan_;
  std::optional<int> engine_;
  const int64_t reserve_bytes_ = offload::available_host_bytes() / kReserveParts;
  Clock::time_point deadline_ = Clock::now() + options_.timeout;
  ScratchFolder scratch_{"tessera-trial"};
  monitor::TrialReader reader_;
  std::vector<int64_t> applied_;  ///< By rank.
  std::vector<double> rates_;
  std::set<int> planned_;   ///< The engines whose plan has come.
  std::set<int64_t> pids_;  ///< Of the engines, which a script may have started.
  Outcome outcome_;
  bool over_ = false;
  LocalRanks ranks_;  ///< Last, so that they are dead before their folder goes.
};

}  // namespace

Outcome run_trial(const RunOptions& options, const std::vector<std::string>& overrides,
                  const PlanSink& on_plan) {
  return Run(options, overrides, on_plan).finish();
}

}  // namespace tessera::tune
