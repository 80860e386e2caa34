#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/config/resolve.h"
#include "tessera/memory.h"

// What `tessera check` finds out about a config, without a model or a device.
namespace tessera::config {

struct CheckOptions {
  /// Unset, as many as the batch sizes imply, or else one.
  std::optional<int> ranks = {};
  std::optional<int> ranks_per_machine = {};  ///< Unset, all are on one.
  std::optional<int64_t> parameters = {};
  bool strict = false;
};

struct Checked {
  Resolved resolved;    ///< With "auto" left standing, and a remark that says where.
  std::string summary;  ///< The main settings, one to a line.
  /// Of one rank that computes on an accelerator, if the parameters were counted.
  std::optional<MemoryReport> memory;
  std::string traffic =
      {};  ///< Likewise, a table of what a step sends, if there are several ranks.
};

/// Throws `ConfigError`.
Checked check(const Config& config, const CheckOptions& options);

/// Reads 125000000, 1.25e8, 125M or 0.125B. Throws `UsageError`.
int64_t parse_parameter_count(std::string_view text);

}  // namespace tessera::config
