#include "integrations/tune/tune.h"

#include <algorithm>
#include <iostream>
#include <span>
#include <utility>

#include "engine/files/file.h"
#include "integrations/earlier_path.h"
#include "integrations/launch/launch.h"
#include "integrations/launch/signal_watch.h"
#include "integrations/tune/search.h"
#include "integrations/tune/table.h"
#include "tessera/error.h"

namespace tessera::tune {
namespace {

void say(const std::string& line) { std::cerr << "tessera: " + line + '\n'; }

void show_output(const Outcome& outcome) {
  if (outcome.output.empty()) return;
  say("the program's output ended with:");
  std::cerr << outcome.output << (outcome.output.ends_with('\n') ? "" : "\n");
}

/// Each of the ranks would start ranks of its own.
void refuse_launchers(const std::vector<std::string>& command) {
  const std::string name = std::filesystem::path(command.front()).filename();
  if (name == "torchrun" || name == "mpirun" || name == "mpiexec" || name == "srun" ||
      (name == "tessera" && command.size() > 1 && command[1] == "launch")) {
    throw UsageError("tune starts the ranks itself; name the program alone, without its launcher");
  }
}

void require_writable(const std::filesystem::path& path) {
  try {
    const files::OutputFile unpublished(path);
  } catch (const FileError& error) {
    throw UsageError(std::string("--output: ") + error.what());
  }
}

class Tuner {
 public:
  explicit Tuner(const Request& request) : request_(request), options_(request.run) {}

  int run() {
    try {
      const Outcome first =
          run_trial(options_, {}, [this](int engine, bool tuned, const monitor::TrialPlan& plan) {
            return take_plan(engine, tuned, plan);
          });
      if (!subject_ || first.verdict == Verdict::too_short) give_up(first);
      report(subject_->given(), first);
      search_
          .emplace(
              *subject_, options_.budget, request_.max_trials,
              [this](const Choice& choice) {
                return report(choice, run_trial(options_, subject_->overrides(choice)));
              },
              first)
          .run();
    } catch (const Interrupted& interrupt) {
      if (search_) std::cout << table_of(search_->ranked(), subject_->given());
      say("interrupted, so no config is written");
      return 128 + interrupt.signal;
    }
    conclude();
    return 0;
  }

 private:
  std::optional<Outcome> take_plan(int engine, bool tuned, const monitor::TrialPlan& plan) {
    engines_ = std::max(engines_, engine + 1);
    if (!tuned) return std::nullopt;
    if (!plan.accelerator && options_.budget[MemoryTier::device] != kUnlimited) {
      throw UsageError(
          "the program computes on the CPU, so --device-memory limits nothing; use --host-memory");
    }
    options_.engine = engine;
    const Bytes planned = subject_.emplace(plan, request_.nvme_path).planned(subject_->given());
    say("tuning " + std::to_string(plan.model.parameters) + " parameters at a global batch of " +
        std::to_string(subject_->batch().global) + ", within " +
        mebibytes(options_.budget[MemoryTier::host]) + " MiB of host memory for each rank");
    const std::string cause = excess(planned, options_.budget);
    if (cause.empty()) return std::nullopt;
    return Outcome{.verdict = Verdict::pruned, .cause = cause, .peak = planned};
  }

  /// No override can help with these.
  [[noreturn]] void give_up(const Outcome& first) const {
    show_output(first);
    if (subject_) {
      throw UsageError("the program " + first.cause +
                       ", and a trial needs two or more; let it run longer");
    }
    if (first.verdict == Verdict::too_short) {
      throw UsageError(
          engines_ == 0
              ? "the program ended without calling Engine::initialize, so there is nothing to tune"
          : options_.engine
              ? "the program has no such engine; give --engine a number below " +
                    std::to_string(engines_)
              : "no engine of the program has anything to train; give one an optimizer");
    }
    const std::string message =
        "the program did not get as far as its engine's plan: " + first.cause;
    if (first.verdict == Verdict::too_large) {
      throw Error(message +
                  "; raise --host-memory, or build the model with tessera::build_deferred");
    }
    if (first.refused) throw UsageError(message);
    throw Error(message +
                "; check that it runs under `tessera launch`, or raise --timeout if it is slow");
  }

  Outcome report(const Choice& choice, const Outcome& outcome) {
    say("trial " + std::to_string(++trials_) + ": " + describe(choice, outcome));
    if (outcome.verdict == Verdict::failed && !std::exchange(shown_failure_, true))
      show_output(outcome);
    return outcome;
  }

  void conclude() const {
    std::cout << table_of(search_->ranked(), subject_->given()) << std::flush;
    if (engines_ > 1) {
      say("notice: the program has several engines, and engine " +
          std::to_string(options_.engine.value_or(0)) + " was tuned; --engine picks another");
    }
    if (search_->micro_batch_ignored()) {
      say("notice: the micro-batch stays as given, since the program does not size its batches by "
          "Engine::train_micro_batch_size_per_gpu");
    }
    if (search_->cut_short()) say("notice: there was more to try; raise --max-trials for that");
    const std::optional<Result> best = search_->best();
    if (!best) {
      throw Error(std::string("no trial ran within the budget, so no config is written; mend what "
                              "failed, or raise the budget") +
                  (subject_->has_nvme() ? "" : ", or allow NVMe offload with --nvme-path"));
    }
    write(subject_->tuned(request_.config, best->choice).to_json() + '\n');
    std::cout << "\nWrote " << request_.output.string() << " with "
              << describe(best->choice, best->outcome) << '\n';
    if (const auto contested = subject_->contested(request_.config, best->choice);
        !contested.empty()) {
      say("warning: the program itself set " + config::join(contested, ", ") +
          "; if a flag or its code does that, remove it, or it will override the tuned config");
    }
  }

  void write(const std::string& text) const {
    // It takes the mode of a file that is there before that moves away.
    files::OutputFile file(request_.output, {request_.source});
    file.append(std::as_bytes(std::span(text)));
    if (!request_.replaces && exists(request_.output)) {
      const auto earlier =
          earlier_path(std::filesystem::path(request_.output).replace_extension() += ".",
                       request_.output.extension());
      std::filesystem::rename(request_.output, earlier);
      say("notice: the earlier result is now " + earlier.string());
    }
    file.publish();
  }

  const Request& request_;
  RunOptions options_;
  SignalWatch signals_;
  std::optional<Subject> subject_;
  std::optional<Search> search_;
  int engines_ = 0;
  int trials_ = 0;
  bool shown_failure_ = false;
};

}  // namespace

int tune(const Request& request) {
  if (request.run.command.empty()) throw UsageError("tune: no program given; name one after --");
  refuse_launchers(request.run.command);
  require_writable(request.output);
  return Tuner(request).run();
}

}  // namespace tessera::tune
