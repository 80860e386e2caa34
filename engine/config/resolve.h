#pragma once

#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "tessera/config.h"
#include "tessera/log.h"

namespace tessera::config {

struct ResolveOptions {
  int world_size = 1;
  bool knows_ranks = true;  ///< False where `world_size` is a guess, which groups need not divide.
  std::optional<int> ranks_per_machine = {};  ///< Unset, all are on one.
  /// `initialize` refuses an "auto" that changes the maths; `check` lets it stand.
  bool allow_auto = false;
  bool strict = false;  ///< Warnings are errors.
  std::vector<std::string> registered_optimizers = {};
  std::vector<std::string> registered_schedulers = {};
  /// Optimizers ("" is the main one) whose section of that kind gives way to an argument. An
  /// "auto" or an unknown type there is then no error, and the section is left out of `Settings`.
  std::vector<std::string> optimizers_from_code = {};
  std::vector<std::string> schedulers_from_code = {};
};

struct Remark {
  LogLevel level = LogLevel::notice;
  std::string text;
};

struct Resolved {
  Settings settings;
  Config config;  ///< Under canonical keys, with defaults and batch sizes filled in.
  std::vector<Remark> remarks;
};

/// Throws one `ConfigError` that lists every problem.
Resolved resolve(const Config& config, const ResolveOptions& options);

/// The paths at which two configs differ, each with both values.
std::vector<std::string> differences(const Config& a, const Config& b);

}  // namespace tessera::config
