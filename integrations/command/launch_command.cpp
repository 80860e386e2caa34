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

  Arguments program;
  return options.parse(arguments, program) ? tessera::launch(ranks, program) : 0;
}

}  // namespace tessera::command
