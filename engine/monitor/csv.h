#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "engine/monitor/file_monitor.h"

namespace tessera::monitor {

/// DeepSpeed's `csv_monitor`: one file for each name, with rows of samples and value.
class CsvMonitor : public FileMonitor {
 public:
  explicit CsvMonitor(const std::filesystem::path& folder) : FileMonitor(folder, "csv_monitor") {}

  void write(std::span<const Measurement> measurements) override;
  void resume_at(int64_t samples) override;

 private:
  const std::filesystem::path& file_of(const std::string& name);
  void write_row(const Measurement& measurement);

  std::map<std::string, std::filesystem::path> files_;  ///< By name.
  std::optional<int64_t> resumed_at_;
  std::map<std::string, std::string> rows_at_resume_;  ///< Written since, and not past it; by name.
  std::set<std::string> trimmed_;  ///< Names whose files have nothing left to supersede.
};

}  // namespace tessera::monitor
