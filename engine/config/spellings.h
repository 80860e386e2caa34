#pragma once

#include <string>
#include <string_view>

#include "engine/config/node.h"

// Old spellings that differ in shape. Those that differ only in name are in `Key::old_names`.
namespace tessera::config {

/// An old flag of "zero_optimization", and the section whose device it sets to "cpu".
struct OffloadFlag {
  std::string_view flag;
  std::string_view section;
};
inline constexpr OffloadFlag kOffloadFlags[] = {{"cpu_offload", "offload_optimizer"},
                                                {"cpu_offload_param", "offload_param"}};

/// Rewrites `"zero_optimization": true` and the offload flags. A flag stays where it is invalid or
/// stands beside its section, for validation to report.
Node modernised(Node root);

}  // namespace tessera::config
