#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>

namespace tessera::training {

struct StepMetrics {
  int64_t step = 0;            ///< From 1.
  double loss = 0;             ///< The mean over the global batch.
  double lr = 0;               ///< The rate of this step's update.
  double grad_norm = 0;        ///< Before clipping.
  double step_seconds = 0;     ///< Since the previous step ended.
  int64_t peak_rss_bytes = 0;  ///< The largest of any rank.
};

/// One JSON object per line. Numbers round-trip, and one that is not finite is null.
class MetricsFile {
 public:
  /// Keeps the whole lines of the steps up to `steps_done`, and drops the rest.
  MetricsFile(const std::filesystem::path& path, int64_t steps_done);

  /// Flushes the line. Throws `FileError`.
  void write(const StepMetrics& metrics);

 private:
  std::filesystem::path path_;
  std::ofstream out_;
};

/// The most memory that this process has had resident (VmHWM).
int64_t peak_rss_bytes();

}  // namespace tessera::training
