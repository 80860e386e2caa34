#pragma once

#include <optional>

#include "engine/monitor/file_monitor.h"

namespace tessera::monitor {

/// DeepSpeed's `tensorboard`: scalars against samples, in an event file of this run's own.
class TensorBoardMonitor : public FileMonitor {
 public:
  explicit TensorBoardMonitor(const std::filesystem::path& folder);

  void write(std::span<const Measurement> measurements) override;
  void resume_at(int64_t samples) override { resumed_at_ = samples; }

 private:
  std::filesystem::path file_;
  std::optional<int64_t> resumed_at_;
};

}  // namespace tessera::monitor
