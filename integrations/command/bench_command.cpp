#include <iostream>
#include <nlohmann/json.hpp>

#include "engine/config/check.h"
#include "engine/world/environment.h"
#include "integrations/command/bench/offload.h"
#include "integrations/command/commands.h"
#include "integrations/command/options.h"
#include "integrations/command/relaunch.h"
#include "integrations/launch/launch.h"
#include "tessera/error.h"

namespace tessera::command {

int bench(const Arguments& arguments) {
  std::string subject;
  std::string config_path;
  std::string count = "100M";
  std::string model_text;
  int64_t seq_len = models::GptSpec().positions;
  std::string nvme_path;
  std::vector<std::string> assignments;
  int ranks = 0;
  bool json = false;
  Options options(
      "Usage: tessera bench offload [OPTION...]\n\n"
      "Measures the bus, the disk, the CPU's update and a training step, on all ranks at once,\n"
      "and suggests values for aio and offload_optimizer.ratio.");
  auto add = options.add();
  add("subject", po::value(&subject)->value_name("NAME"),
      "what to measure, which is offload; --subject may be left out");
  add("config", po::value(&config_path)->value_name("FILE"),
      "a DeepSpeed config; by default stage 2 with the optimizer offloaded");
  add("params", po::value(&count)->value_name("COUNT"),
      "about how many parameters the GPT has, as in 350M or 7e9; by default 100M");
  add("model", po::value(&model_text)->value_name("SPEC"),
      "its exact shape instead, as in gpt:layers=8,width=1024,heads=16,vocab=8192");
  add("seq-len", po::value(&seq_len)->default_value(seq_len)->value_name("N"),
      "tokens in a sequence");
  add("ranks", po::value(&ranks)->value_name("N"),
      "processes to start on this machine; by default one, or those of the launcher");
  add("nvme-path", po::value(&nvme_path)->value_name("DIR"),
      "a folder on the disk to measure; it replaces the config's nvme_path");
  add("json", po::bool_switch(&json), "print the report as JSON");
  options.add_assignments(assignments);
  options.add_positional("subject");
  if (!options.parse(arguments)) return 0;

  if (subject != "offload") throw po::error("name what to measure, which can only be offload");
  if (options.given("ranks")) require_range("--ranks", ranks, 1, kMaxLocalRanks);
  if (options.given("nvme-path") && nvme_path.empty()) throw po::error("--nvme-path is empty");
  if (options.given("model") && options.given("params")) {
    throw po::error("--model and --params both say how large the model is; leave one out");
  }
  require_range("--seq-len", seq_len, 1, 1 << 20);
  const models::GptSpec model =
      options.given("model") ? models::GptSpec::parse(model_text, seq_len)
                             : bench::shape_for(config::parse_parameter_count(count), seq_len);
  Config config = options.given("config") ? Config::from_file(config_path)
                                          : bench::default_config(!nvme_path.empty());
  for (const std::string& assignment : assignments) config.assign(assignment);

  const auto plan = [&](int size) { return bench::plan_offload(config, model, nvme_path, size); };
  if (ranks > 1 && !is_launched_as_one_of(ranks)) {
    return relaunch("bench", arguments, options, ranks, [&] { plan(ranks); });
  }
  const int started = bench::ranks_of_environment();
  if (options.given("ranks") && ranks != started) {
    throw UsageError("--ranks is " + std::to_string(ranks) + ", but a launcher has started " +
                     std::to_string(started) + "; leave --ranks out");
  }
  const auto report = bench::measure_offload(plan(started));
  if (!report) return 0;
  constexpr auto kReplace = nlohmann::json::error_handler_t::replace;  // A path may be any bytes.
  std::cout << (json ? report->dump(2, ' ', false, kReplace) + '\n'
                     : bench::offload_summary(*report));
  return 0;
}

}  // namespace tessera::command
