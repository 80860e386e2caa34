#include <chrono>
#include <filesystem>

#include "integrations/command/commands.h"
#include "integrations/command/options.h"
#include "integrations/launch/launch.h"
#include "integrations/tune/tune.h"
#include "offload/host/limits.h"

namespace tessera::command {

int tune(const Arguments& arguments) {
  constexpr int kMostRepeats = 1'000'000;
  tune::Request request;
  tune::RunOptions& run = request.run;
  std::string config_path, output, device, host, nvme;
  int64_t timeout = run.timeout.count();
  int engine = 0;
  Options options(
      "Usage: tessera tune --config FILE --ranks N [OPTION...] -- PROGRAM [ARGUMENT...]\n\n"
      "Finds a fast stage, offload, micro-batch and unit size within memory budgets, by short\n"
      "trials of any program that calls Engine::initialize. The global batch stays the same.\n"
      "Budgets are for each rank, and are written as 24GiB or 500MB.");
  auto add = options.add();
  add("config", po::value(&config_path)->required()->value_name("FILE"),
      "the config that the program reads");
  add("ranks", po::value(&run.ranks)->required()->value_name("N"),
      "processes to start on this machine");
  add("output", po::value(&output)->value_name("FILE"),
      "where to write the best config; by default NAME.tuned.json beside --config");
  add("device-memory", po::value(&device)->value_name("SIZE"),
      "the budget on its GPU; by default whatever runs");
  add("host-memory", po::value(&host)->value_name("SIZE"),
      "the budget of resident memory; by default a share of 90% of what is available");
  add("nvme-space", po::value(&nvme)->value_name("SIZE"),
      "the budget of swap files; by default whatever fits");
  add("nvme-path", po::value(&request.nvme_path)->value_name("DIR"),
      "a folder for NVMe offload; by default the config's, or else that is not tried");
  add("max-trials", defaulted(request.max_trials, "N"), "the most times to start the program");
  add("updates", defaulted(run.updates, "N"), "updates to time in a trial, after the first");
  add("timeout", defaulted(timeout, "SECONDS"), "ends a trial that makes no update for so long");
  add("engine", po::value(&engine)->value_name("N"),
      "which of the program's engines to tune, from 0; by default the first that trains");
  if (!options.parse(arguments, run.command)) return 0;

  require_range("--ranks", run.ranks, 1, kMaxLocalRanks);
  require_range("--max-trials", request.max_trials, 1, kMostRepeats);
  require_range("--updates", run.updates, 1, kMostRepeats);
  require_range("--timeout", timeout, 1, kMostRepeats);
  require_range("--engine", engine, 0, kMostRepeats);
  run.timeout = std::chrono::seconds(timeout);
  if (options.given("engine")) run.engine = engine;
  if (options.given("nvme-path") && request.nvme_path.empty())
    throw po::error("--nvme-path is empty");
  run.budget[MemoryTier::host] = options.given("host-memory")
                                     ? tune::parse_size("--host-memory", host)
                                     : offload::available_host_bytes() / 10 * 9 / run.ranks;
  if (options.given("device-memory"))
    run.budget[MemoryTier::device] = tune::parse_size("--device-memory", device);
  if (options.given("nvme-space"))
    run.budget[MemoryTier::nvme] = tune::parse_size("--nvme-space", nvme);
  request.config = Config::from_file(config_path);
  request.source = config_path;
  request.replaces = options.given("output");
  request.output = request.replaces
                       ? std::filesystem::path(output)
                       : std::filesystem::path(config_path).replace_extension(".tuned.json");
  return tune::tune(request);
}

}  // namespace tessera::command
