#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <boost/program_options/errors.hpp>
#include <iomanip>
#include <iostream>
#include <string_view>

#include "integrations/command/commands.h"
#include "integrations/flags.h"
#include "integrations/launch/launch.h"
#include "tessera/error.h"

namespace tessera::command {
namespace {

struct Subcommand {
  std::string_view name;
  int (*run)(const Arguments&);
  std::string_view summary;
};

constexpr std::array<Subcommand, 6> kSubcommands = {{
    {"train", train, "train or fine-tune a language model, under a DeepSpeed config"},
    {"check", check, "validate a config, and estimate the memory that it needs"},
    {"tune", tune, "find a fast config that fits, by short trials of a program"},
    {"export", export_checkpoint, "write a checkpoint's weights as one safetensors file"},
    {"launch", launch, "run a program of your own as several local ranks"},
    {"bench", bench, "measure what this machine gives offloading"},
}};

void print_usage(std::ostream& out) {
  out << "Usage: tessera COMMAND [OPTION...]\n\n";
  for (const Subcommand& command : kSubcommands) {
    out << "  " << std::left << std::setw(8) << command.name << command.summary << '\n';
  }
  out << "\n`tessera COMMAND --help` lists its options, and `tessera --version` the version.\n"
         "Exit status: 0 on success, 2 for refused input, 1 for a failed run.\n";
}

bool is_local_rank(const std::string& argument) {
  return std::ranges::any_of(kLocalRankFlags, [&](const std::string& name) {
    return argument.starts_with("--" + name + "=");
  });
}

int dispatch(Arguments arguments) {
  if (!arguments.empty() && is_local_rank(arguments.front())) {
    check_local_rank(arguments.front().substr(arguments.front().find('=') + 1));
    arguments.erase(arguments.begin());
  }
  if (arguments.empty()) {
    print_usage(std::cerr);
    return kExitRefused;
  }
  const std::string& name = arguments.front();
  if (name == "--help" || name == "-h" || name == "help") {
    print_usage(std::cout);
    return 0;
  }
  if (name == "--version") {
    std::cout << "tessera " TESSERA_VERSION "\n";
    return 0;
  }
  const auto* command = std::find_if(kSubcommands.begin(), kSubcommands.end(),
                                     [&](const Subcommand& known) { return known.name == name; });
  if (command == kSubcommands.end()) {
    throw UsageError("there is no command '" + name + "'; see `tessera --help`");
  }
  try {
    return command->run({arguments.begin() + 1, arguments.end()});
  } catch (const boost::program_options::error& error) {
    throw UsageError(std::string(error.what()) + "; see `tessera " + name + " --help`");
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  }
}

int report_error(const std::exception& error, int status) {
  std::cerr << std::string("tessera: error: ") + error.what() + "\n";
  return status;
}

}  // namespace
}  // namespace tessera::command

int main(int argc, char** argv) {
  using tessera::command::report_error;
  try {
    const int status = tessera::command::dispatch({argv + 1, argv + argc});
    if (!std::cout.flush()) throw tessera::FileError("cannot write to standard output");
    return status;
  } catch (const tessera::ConfigError& error) {
    return report_error(error, tessera::kExitRefused);
  } catch (const tessera::UsageError& error) {
    return report_error(error, tessera::kExitRefused);
  } catch (const std::exception& error) {
    return report_error(error, tessera::kExitFailed);
  }
}
