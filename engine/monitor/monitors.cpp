#include "engine/monitor/monitors.h"

#include <utility>

#include "engine/monitor/csv.h"
#include "engine/monitor/tensorboard.h"
#include "tessera/error.h"

namespace tessera::monitor {

Monitors::Monitors(const config::MonitorSettings& settings,
                   const std::vector<std::shared_ptr<Monitor>>& own, LogSink log,
                   const std::string& writer)
    : log_(std::move(log)) {
  if (settings.csv_folder) {
    all_.push_back({"csv_monitor", files_.emplace_back(std::make_shared<CsvMonitor>(
                                       *settings.csv_folder, writer))});
  }
  if (settings.tensorboard_folder) {
    all_.push_back({"tensorboard", files_.emplace_back(std::make_shared<TensorBoardMonitor>(
                                       *settings.tensorboard_folder, writer))});
  }
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i]) all_.push_back({"monitor " + std::to_string(i), own[i]});
  }
}

void Monitors::write(std::span<const Measurement> measurements) {
  const std::string subject = measurements.empty() ? "" : measurements.front().name;
  for (Entry& entry : all_) {
    const auto warn = [&](const char* cause) {
      if (entry.failed_on) return;
      entry.failed_on = subject;
      log_(LogLevel::warning, entry.name + " loses measurements, and training goes on: " + cause);
    };
    try {
      entry.monitor->write(measurements);
      if (entry.failed_on == subject) entry.failed_on.reset();
    } catch (const std::exception& error) {
      warn(error.what());
    } catch (...) {
      warn("it threw what is no std::exception");
    }
  }
}

void Monitors::resume_from(const Origin& origin) {
  for (const auto& file : files_) {
    try {
      file->resume_from(origin);
    } catch (const FileError&) {
      // Then its points are of unknown origin, and stay.
    }
  }
}

void Monitors::note_save() {
  for (const auto& file : files_) {
    try {
      file->note_save();
    } catch (const FileError&) {
      // The checkpoint is sound, and the next save tries again.
    }
  }
}

}  // namespace tessera::monitor
