#include "integrations/command/options.h"

#include <algorithm>
#include <iostream>

#include "tessera/error.h"

namespace tessera::command {

Options::Options(const std::string& usage) : described_(usage + "\n\nOptions", 100) {
  add()("help,h", "print this help");
}

void Options::add_assignments(std::vector<std::string>& assignments) {
  add()("set", po::value(&assignments)->value_name("KEY=VALUE"),
        "override a config key, as in zero_optimization.stage=3; repeatable");
}

bool Options::parse(const Arguments& arguments) {
  // An abbreviation that works today would break when a later option shares it.
  const int style = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  po::command_line_parser parser(arguments);
  po::store(parser.options(described_).positional(positional_).style(style).run(), values_);
  if (given("help")) {
    std::cout << described_;
    return false;
  }
  po::notify(values_);
  return true;
}

bool Options::parse(const Arguments& arguments, Arguments& program) {
  const auto divider = std::find(arguments.begin(), arguments.end(), "--");
  program.assign(divider == arguments.end() ? divider : divider + 1, arguments.end());
  try {
    return parse({arguments.begin(), divider});
  } catch (const po::too_many_positional_options_error&) {
    throw po::error("put -- before the program");
  }
}

void require_range(std::string_view option, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return;
  throw UsageError(std::string(option) + " must be from " + std::to_string(low) + " to " +
                   std::to_string(high) + ", not " + std::to_string(value));
}

Config load_config(const std::string& path, const std::vector<std::string>& assignments) {
  Config config = Config::from_file(path);
  for (const std::string& assignment : assignments) config.assign(assignment);
  return config;
}

}  // namespace tessera::command
