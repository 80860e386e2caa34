#pragma once

#include <string>

#include "engine/monitor/file_monitor.h"

namespace tessera::monitor {

/// DeepSpeed's `tensorboard`: scalars against samples, in an event file of this run's own.
class TensorBoardMonitor : public FileMonitor {
 public:
  TensorBoardMonitor(const std::filesystem::path& folder, const std::string& writer);

  void write(std::span<const Measurement> measurements) override;

 private:
  bool would_hide_others(const Origin& origin) const;

  std::filesystem::path file_;
};

}  // namespace tessera::monitor
