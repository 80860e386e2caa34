#include "integrations/command/options.h"

#include <algorithm>

namespace tessera::command {

Options::Options(const std::string& usage) : described_(flags_with_help(usage + "\n\nOptions")) {}

void Options::add_assignments(std::vector<std::string>& assignments) {
  add()("set", po::value(&assignments)->value_name("KEY=VALUE"), kSetFlagHelp);
}

bool Options::parse(const Arguments& arguments) {
  return parse_flags(po::command_line_parser(arguments), described_, positional_, values_);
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

}  // namespace tessera::command
