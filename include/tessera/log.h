#pragma once

#include <functional>
#include <string_view>

namespace tessera {

enum class LogLevel {
  info,     ///< What the engine decided or did.
  notice,   ///< Something asked for has no effect, or gave way to something else.
  warning,  ///< Probably a mistake.
};

/// Receives one line at a time, without a line end. The default sink writes to standard error.
/// In the line of `wall_clock_breakdown`, "fwd" leaves out calls without gradients.
using LogSink = std::function<void(LogLevel, std::string_view)>;

}  // namespace tessera
