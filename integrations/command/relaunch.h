#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "integrations/command/options.h"
#include "integrations/launch/launch.h"
#include "tessera/error.h"

namespace tessera::command {

/// Runs the subcommand `name` again as `ranks` local ranks, and returns the exit status. `rehearse`
/// comes first and repeats what each rank will check, so that bad input is refused only once.
inline int relaunch(const std::string& name, Arguments arguments, const Options& options, int ranks,
                    const std::function<void()>& rehearse) {
  if (options.given("config") && !std::filesystem::is_regular_file(options.text("config"))) {
    throw UsageError("every rank reads --config, so it must be a file, not a pipe");
  }
  rehearse();
  arguments.insert(arguments.begin(), name);
  return launch_self(ranks, arguments);
}

}  // namespace tessera::command
