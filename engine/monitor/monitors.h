#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "engine/monitor/file_monitor.h"
#include "tessera/log.h"

namespace tessera::monitor {

/// The config's monitors and the user's, as one.
class Monitors {
 public:
  Monitors() = default;
  /// Throws `FileError` for a folder that cannot be written.
  Monitors(const config::MonitorSettings& settings,
           const std::vector<std::shared_ptr<Monitor>>& own, LogSink log,
           const std::string& writer);

  size_t size() const { return all_.size(); }
  /// A monitor that throws gets one warning, until a like write has worked. Training must go on.
  void write(std::span<const Measurement> measurements);
  /// See `FileMonitor`. Neither throws.
  void resume_from(const Origin& origin);
  void note_save();

 private:
  struct Entry {
    std::string name;
    std::shared_ptr<Monitor> monitor;
    std::optional<std::string> failed_on = {};  ///< The first name of the write that failed.
  };

  std::vector<Entry> all_;
  std::vector<std::shared_ptr<FileMonitor>> files_;
  LogSink log_;
};

}  // namespace tessera::monitor
