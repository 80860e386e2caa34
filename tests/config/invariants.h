#pragma once

#include <string_view>

namespace tessera::config {

enum class Verdict { unreadable, refused, accepted };

/// Takes any bytes as far through the config layer as they go. Throws `std::logic_error` if a
/// promise breaks on the way, and lets through every exception that is no `ConfigError`.
Verdict exercise(std::string_view bytes);

}  // namespace tessera::config
