// pretend_trainer CONFIG FATE0 FATE1 FATE2 FATE3
//
// Reports as an engine in a trial does, with made-up times, and meets the fate of its stage.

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

int main(int /*argc*/, char** argv) {
  const int rank = std::stoi(std::getenv("RANK"));
  const int ranks = std::stoi(std::getenv("WORLD_SIZE"));
  const monitor::Trial trial(rank, [](LogLevel /*level*/, std::string_view /*line*/) {});
  const Config given = Config::from_file(argv[1]);
  const config::Resolved resolved = config::resolve(trial.apply(given), {.world_size = ranks});
  const int stage = resolved.settings.zero.stage;
  const std::string fate = rank == ranks - 1 ? argv[2 + stage] : "train";
  std::signal(SIGTERM, [](int /*number*/) { std::abort(); });
  std::ofstream("pids", std::ios::app) << getpid() << '\n';
  trial.report(monitor::TrialPlan{.ranks = ranks,
                                  .pid = getpid(),
                                  .model = {1000, 1000, 2000},
                                  .given_config = given.to_json(),
                                  .resolved_config = resolved.config.to_json()});
  if (fate == "crash" || fate == "exhaust") {
    std::cerr << (fate == "crash" ? "a bug\n" : "CUDA out of memory\n");
    return 3;
  }
  if (fate == "plod") {
    for (int update = 0; update < 1200; ++update) {
      trial.report(monitor::TrialUpdate{.applied = true, .seconds = 1.0, .samples = 1});
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    return 0;
  }
  const std::string ballast(fate == "swell" ? 150 << 20 : 0, 'x');
  const int updates = fate == "train" ? 10 : fate == "once" ? 1 : fate == "twice" ? 2 : 0;
  for (int update = 0; update < updates; ++update) {
    trial.report(monitor::TrialUpdate{.applied = true,
                                      .seconds = update == 0 ? 1e-6 : 1.0 + stage,
                                      .samples = resolved.settings.batch.global});
  }
  if (fate != "once" && fate != "twice") std::this_thread::sleep_for(std::chrono::minutes(5));
  std::cout << ballast.substr(0, 1);
}
