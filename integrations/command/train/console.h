#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tessera/memory.h"
#include "tessera/trainer.h"

// What `tessera train` shows to people.
namespace tessera::training {

/// On a terminal, one line that is redrawn. Elsewhere, a line for the first step, for each tenth
/// of the run and at least once a minute.
class Progress {
 public:
  explicit Progress(int64_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(const StepReport& report);
  /// Shows a line that stays.
  void say(const std::string& line);

 private:
  int64_t steps_;
  bool terminal_;
  bool line_open_ = false;
  int64_t updates_ = 0;
  double mean_step_seconds_ = 0;
  double mean_tokens_ = 0;
  double unshown_seconds_ = 0;
};

struct RankMemory {
  MemoryReport engine;
  int64_t peak_rss_bytes = 0;
};

/// A table of peak bytes, with a row for each tier that each rank uses.
std::string memory_table(std::span<const RankMemory> ranks);

/// `bytes` with \xNN in place of whatever is not UTF-8 or could control a terminal.
std::string printable(std::string_view bytes);

}  // namespace tessera::training
