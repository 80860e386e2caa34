#include <algorithm>

#include "integrations/command/commands.h"
#include "integrations/command/options.h"
#include "integrations/launch/launch.h"

namespace tessera::command {

int launch(const Arguments& arguments) {
  int ranks = 0;
  Options options(
      "Usage: tessera launch --ranks N -- PROGRAM [ARGUMENT...]\n\n"
      "Runs N copies of PROGRAM on this machine with torchrun's variables, and stops them all\n"
      "when one fails. For several machines, use torchrun, Slurm or mpirun.");
  options.add()("ranks", po::value(&ranks)->required()->value_name("N"), "the number of copies");

  const auto divider = std::find(arguments.begin(), arguments.end(), "--");
  try {
    if (!options.parse({arguments.begin(), divider})) return 0;
  } catch (const po::too_many_positional_options_error&) {
    throw po::error("put -- before the program");
  }
  return tessera::launch(ranks,
                         {divider == arguments.end() ? divider : divider + 1, arguments.end()});
}

}  // namespace tessera::command
