#include <iomanip>
#include <sstream>

#include "integrations/command/bench/probes.h"

namespace tessera::bench {

std::string offload_summary(const Json& report) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(2) << report.at("parameters") << " parameters on "
      << report.at("ranks") << " x " << report.at("device").get<std::string>() << ", ZeRO stage "
      << report.at("stage") << ". Rates are per rank.\n\n";
  const auto row = [&](const std::string& name) -> std::ostream& {
    return out << std::left << std::setw(18) << name;
  };
  const auto giga = [](const Json& rate) { return rate.get<double>() / 1e9; };
  const auto milli = [](const Json& seconds) { return seconds.get<double>() * 1e3; };

  for (const auto& [kind, bus] : report.at("bus").items()) {
    if (bus.is_null()) continue;
    row("Bus, " + kind) << giga(bus.at("to_device_bytes_per_second")) << " GB/s to the device, "
                        << giga(bus.at("to_host_bytes_per_second")) << " GB/s to the host\n";
  }
  if (const Json& nvme = report.at("nvme"); !nvme.is_null()) {
    for (const std::string kind : {"configured", "best"}) {
      row("NVMe, " + kind) << giga(nvme.at(kind).at("read_bytes_per_second")) << " GB/s read, "
                           << giga(nvme.at(kind).at("write_bytes_per_second")) << " GB/s written ("
                           << nvme.at("method").get<std::string>() << ")\n";
    }
  }
  const Json& update = report.at("cpu_update");
  row("CPU update") << giga(update.at("parameters_per_second")) << " billion parameters/s on "
                    << update.at("threads") << " thread(s)\n";
  const Json& step = report.at("step");
  row("Step") << milli(step.at("seconds")) << " ms, and " << milli(step.at("synchronous_seconds"))
              << " ms without overlap\n";
  row("Phases") << milli(step.at("forward_seconds")) << " ms forward, "
                << milli(step.at("backward_seconds")) << " ms backward, "
                << milli(step.at("update_seconds")) << " ms update\n";
  row("Bound") << milli(step.at("bound_seconds")) << " ms; the step takes "
               << step.at("over_bound").get<double>() << " times that\n";
  if (const Json& hidden = step.at("hidden_share"); !hidden.is_null()) {
    row("Transfers") << milli(step.at("transfer_seconds")) << " ms, "
                     << std::lround(100 * hidden.get<double>()) << "% hidden\n";
  }
  for (const auto& [key, value] : report.at("suggested").items()) {
    if (!value.is_null()) row("Suggested " + key) << value.dump() << '\n';
  }
  for (const Json& lack : report.at("lacks")) row("Lacks") << lack.get<std::string>() << '\n';
  return std::move(out).str();
}

}  // namespace tessera::bench
