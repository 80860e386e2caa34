#pragma once

#include <filesystem>
#include <string>

#include "integrations/tune/run.h"

namespace tessera::tune {

struct Request {
  Config config;  ///< The user's file.
  std::filesystem::path output;
  std::string nvme_path;
  int max_trials = 20;
  RunOptions run;
};

/// Tunes, with progress on standard error and the table on standard output, and writes the best
/// config. Returns an exit status. Throws `UsageError` for a program that cannot be tuned.
int tune(const Request& request);

}  // namespace tessera::tune
