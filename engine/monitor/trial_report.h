#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <variant>
#include <vector>

#include "engine/config/estimate.h"
#include "tessera/config.h"
#include "tessera/log.h"

// What an engine under `tessera tune` is told, and what it reports. See engine/monitor/trial.h.
namespace tessera::monitor {

/// What `initialize` knows before it allocates.
struct TrialPlan {
  int ranks = 0;
  int64_t pid = 0;
  bool accelerator = false;
  config::ModelSize model = {};
  int64_t other_bytes = 0;        ///< Resident, without the model.
  std::string given_config = {};  ///< As the program passed it.
  std::string resolved_config = {};
};

/// One accumulation boundary. Bytes are peaks so far.
struct TrialUpdate {
  bool applied = false;
  double seconds = 0;  ///< Since the previous one.
  int64_t samples = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  int64_t nvme_bytes = 0;
  int64_t unit_numel = 0;
  bool read_micro_batch = false;  ///< The program has asked the engine for its size.
  /// The elements that went into the first micro-batch, or else its weight, or else 0.
  double first_batch_extent = 0;
};

struct TrialReport {
  int engine = 0;  ///< Among those of its process, from 0.
  int rank = 0;
  std::variant<TrialPlan, TrialUpdate> what;
};

/// One engine's part in the trial that this process is.
class Trial {
 public:
  Trial(int rank, const LogSink& log);

  /// `config` with the overrides, if they are meant for this engine.
  Config apply(Config config) const;
  void report(const std::variant<TrialPlan, TrialUpdate>& what) const;

 private:
  int engine_;
  std::filesystem::path file_;
  std::vector<std::string> overrides_;
};

/// Follows the reports of one trial.
class TrialReader {
 public:
  TrialReader(std::filesystem::path folder, int ranks);

  /// Those that are new since the last call.
  std::vector<TrialReport> read();

 private:
  std::filesystem::path folder_;
  std::vector<int64_t> offsets_;  ///< By rank.
};

}  // namespace tessera::monitor
