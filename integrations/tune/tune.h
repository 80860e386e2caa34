#pragma once

#include <filesystem>
#include <string>

#include "integrations/tune/run.h"

namespace tessera::tune {

struct Request {
  Config config;                 ///< The user's file.
  std::filesystem::path source;  ///< Where it lies.
  std::filesystem::path output;
  /// Whether the user has named `output`. Otherwise a file that is there is set aside.
  bool replaces = false;
  std::string nvme_path;
  int max_trials = 20;
  RunOptions run;
};

/// Tunes, with progress on standard error and the table on standard output, and writes the best
/// config. Returns an exit status. Throws `UsageError` for a program that cannot be tuned.
int tune(const Request& request);

}  // namespace tessera::tune
