#pragma once

#include <cstdint>
#include <optional>

#include "integrations/trainer/run_folder.h"
#include "tessera/config.h"
#include "tessera/sampler.h"

namespace tessera::trainer {

/// What a checkpoint says of the run that saved it.
struct SavedRun {
  /// Of the checkpoint that `folder` will resume from, since the config depends on it. Nothing if
  /// there is none, or if it cannot be read, which loading it will report.
  static std::optional<SavedRun> peek(const RunFolder& folder);

  /// Whether its position is one in other data, or in another order.
  bool had_other_data(int64_t size, bool shuffle) const;
  /// Where to go on in data of that size.
  DistributedSampler::Position position(int64_t size, bool shuffle) const;

  Config state;  ///< The client state, in which the Trainer has the key "trainer".
  int64_t steps = 0;
  int64_t samples = 0;
  /// Empty if the program had changed it, since loading then brings that one back.
  std::optional<int64_t> batch = {};
};

}  // namespace tessera::trainer
