#include <iostream>

#include "engine/config/check.h"
#include "engine/config/secrets.h"
#include "integrations/command/commands.h"
#include "integrations/command/options.h"

namespace tessera::command {

int check(const Arguments& arguments) {
  constexpr int kMaxRanks = 1 << 20;
  std::string path;
  std::string count;
  std::vector<std::string> assignments;
  int ranks = 0;
  int ranks_per_node = 0;
  bool json = false;
  config::CheckOptions request;
  Options options(
      "Usage: tessera check FILE [OPTION...]\n\n"
      "Validates a DeepSpeed config without a model or a GPU, so it knows only the built-in\n"
      "optimizers and schedulers. \"auto\" may stand. Notices and warnings go to standard error.");
  auto add = options.add();
  add("config", po::value(&path)->value_name("FILE"), "the config; --config may be left out");
  add("ranks", po::value(&ranks)->value_name("N"),
      "the number of ranks; by default what the batch sizes imply, or else 1");
  add("ranks-per-node", po::value(&ranks_per_node)->value_name("N"),
      "how many of them share a machine; by default all");
  add("params", po::value(&count)->value_name("COUNT"),
      "estimate memory and traffic for so many parameters, as in 350M or 7e9");
  add("json", po::bool_switch(&json),
      "print only the resolved config, without its secrets, on standard output");
  add("strict", po::bool_switch(&request.strict), "treat warnings as errors");
  options.add_assignments(assignments);
  options.add_positional("config");
  if (!options.parse(arguments)) return 0;

  if (!options.given("config")) throw po::error("name the config to check");
  if (options.given("ranks")) {
    require_range("--ranks", ranks, 1, kMaxRanks);
    request.ranks = ranks;
  }
  if (options.given("ranks-per-node")) {
    require_range("--ranks-per-node", ranks_per_node, 1, kMaxRanks);
    request.ranks_per_machine = ranks_per_node;
  }
  if (options.given("params")) request.parameters = config::parse_parameter_count(count);
  Config config = Config::from_file(path);
  for (const std::string& assignment : assignments) config.assign(assignment);
  const config::Checked checked = config::check(config, request);

  for (const auto& [level, text] : checked.resolved.remarks) {
    std::cerr << "tessera: " << (level == LogLevel::warning ? "warning: " : "notice: ") << text
              << '\n';
  }
  std::cout << (json ? config::without_secrets(checked.resolved.config).to_json() + '\n'
                     : path + " is valid.\n" + checked.summary);
  if (checked.memory) {
    (json ? std::cerr : std::cout)
        << "\nMemory of one rank on a GPU, before activations, gathered weights and buffers:\n"
        << *checked.memory;
  }
  if (!checked.traffic.empty()) {
    (json ? std::cerr : std::cout) << "\nMiB that the ranks of one node send in a step:\n"
                                   << checked.traffic;
  }
  return 0;
}

}  // namespace tessera::command
