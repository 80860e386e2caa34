// pretend_trainer CONFIG FATE0 FATE1 FATE2 FATE3
//
// Reports as an engine in a trial does, with made-up times, and meets the fate of its stage.
// FIRST_ENGINE=frozen or trained puts another engine before that one.

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <thread>

#include "engine/config/resolve.h"
#include "engine/monitor/trial_report.h"

using namespace tessera;

namespace {

/// One engine's part in the trial.
struct Pretender {
  explicit Pretender(const char* config_path) : given(Config::from_file(config_path)) {}

  void report_plan(const config::ModelSize& model) const {
    trial.report(monitor::TrialPlan{.ranks = ranks,
                                    .pid = getpid(),
                                    .model = model,
                                    .given_config = given.to_json(),
                                    .resolved_config = resolved.config.to_json()});
  }

  void report_updates(int count, double seconds) const {
    for (int update = 0; update < count; ++update) {
      trial.report(monitor::TrialUpdate{.applied = true,
                                        .seconds = update == 0 ? 1e-6 : seconds,
                                        .samples = resolved.settings.batch.global});
    }
  }

  int rank = std::stoi(std::getenv("RANK"));
  int ranks = std::stoi(std::getenv("WORLD_SIZE"));
  monitor::Trial trial{rank, [](LogLevel /*level*/, std::string_view /*line*/) {}};
  Config given;
  config::Resolved resolved = config::resolve(trial.apply(given), {.world_size = ranks});
  int stage = resolved.settings.zero.stage;
};

}  // namespace

int main(int /*argc*/, char** argv) {
  if (const char* kind = std::getenv("FIRST_ENGINE")) {
    const Pretender first(argv[1]);
    const bool trained = std::string_view(kind) == "trained";
    first.report_plan({500, trained ? 500 : 0, trained ? 1000 : 0});
    first.report_updates(trained ? 10 : 0, 4.0 - first.stage);
  }
  const Pretender engine(argv[1]);
  const std::string fate = engine.rank == engine.ranks - 1 ? argv[2 + engine.stage] : "train";
  std::signal(SIGTERM, [](int /*number*/) { std::abort(); });
  std::ofstream("pids", std::ios::app) << getpid() << '\n';
  engine.report_plan({1000, 1000, 2000});
  if (fate == "crash" || fate == "exhaust") {
    std::cerr << (fate == "crash" ? "a bug\n" : "CUDA out of memory\n");
    return 3;
  }
  if (fate == "plod") {
    for (int update = 0; update < 1200; ++update) {
      engine.report_updates(1, 1.0);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    return 0;
  }
  const std::string ballast(fate == "swell" ? 150 << 20 : 0, 'x');
  const int updates = fate == "train" ? 10 : fate == "once" ? 1 : fate == "twice" ? 2 : 0;
  engine.report_updates(updates, 1.0 + engine.stage);
  if (fate != "once" && fate != "twice") std::this_thread::sleep_for(std::chrono::minutes(5));
  std::cout << ballast.substr(0, 1);
}
