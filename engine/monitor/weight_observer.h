#pragma once

#include <exception>
#include <string>
#include <utility>

#include "engine/monitor/trace.h"
#include "tessera/log.h"

namespace tessera {

/// Passes gathers and releases on to `trace`, which may be null, and to the user's `sink`. The
/// result is called where nothing may throw: among collectives, and while a pass unwinds.
inline WeightSink weight_observer(Trace* trace, const WeightSink& sink, const LogSink& log) {
  return [trace, sink, &log, warned = false](const WeightEvent& event) mutable {
    const auto warn = [&](const std::string& cause) {
      if (std::exchange(warned, true)) return;
      log(LogLevel::warning, "on_weights has thrown, and training goes on: " + cause);
    };
    if (trace != nullptr) trace->add(event);
    try {
      if (sink) sink(event);
    } catch (const std::exception& error) {
      warn(error.what());
    } catch (...) {
      warn("it is no std::exception");
    }
  };
}

}  // namespace tessera
