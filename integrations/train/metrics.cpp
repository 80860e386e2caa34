#include "integrations/train/metrics.h"

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string>

#include "tessera/error.h"

namespace tessera::training {

MetricsFile::MetricsFile(const std::filesystem::path& path, int64_t steps_done) : path_(path) {
  std::uintmax_t kept = 0;
  std::error_code ignored;  // Writing tells.
  if (std::filesystem::is_regular_file(path, ignored)) {
    std::ifstream earlier(path);
    for (std::string line; std::getline(earlier, line) && !earlier.eof(); kept += line.size() + 1) {
      const auto entry = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
      if (!entry.contains("step") || !(entry["step"] <= steps_done)) break;
    }
    std::filesystem::resize_file(path, kept, ignored);
  }
  out_.open(path, std::ios::app);
}

void MetricsFile::write(const StepMetrics& metrics) {
  const nlohmann::ordered_json line = {{"step", metrics.step},
                                       {"loss", metrics.loss},
                                       {"lr", metrics.lr},
                                       {"grad_norm", metrics.grad_norm},
                                       {"step_seconds", metrics.step_seconds},
                                       {"peak_rss_bytes", metrics.peak_rss_bytes}};
  if (!(out_ << line.dump() << '\n' << std::flush)) {
    throw FileError("cannot write " + path_.string() + ": " + std::strerror(errno));
  }
}

// getrusage will not do: its peak carries over from the process that started this one.
int64_t peak_rss_bytes() {
  constexpr std::string_view kKey = "VmHWM:";
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kKey)) return std::stoll(line.substr(kKey.size())) * 1024;
  }
  return 0;
}

}  // namespace tessera::training
