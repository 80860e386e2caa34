#pragma once

#include <map>
#include <string>
#include <utility>

#include "engine/monitor/file_monitor.h"

namespace tessera::monitor {

/// DeepSpeed's `csv_monitor`: one file for each name, with rows of samples and value.
class CsvMonitor : public FileMonitor {
 public:
  CsvMonitor(const std::filesystem::path& folder, std::string writer)
      : FileMonitor(folder, "csv_monitor", std::move(writer)) {}

  void write(std::span<const Measurement> measurements) override;

 private:
  /// Where this writer has left a file.
  struct End {
    uintmax_t size = 0;
    int64_t samples = 0;
  };

  const std::filesystem::path& file_of(const std::string& name);
  void write_row(const Measurement& measurement);
  void supersede(const Origin& origin);

  std::map<std::string, std::filesystem::path> files_;  ///< By name.
  std::map<std::string, End> ends_;                     ///< By name.
};

}  // namespace tessera::monitor
