#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "tessera/export.h"

namespace tessera {

/// One point of a curve, such as "Train/Samples/train_loss".
struct Measurement {
  std::string name;
  double value = 0;
  int64_t samples = 0;  ///< Trained on so far, which is DeepSpeed's horizontal axis.
  int64_t step = 0;
};

/// Receives what the engine measures, as the config's `csv_monitor` and `tensorboard` do.
class TESSERA_API Monitor {
 public:
  virtual ~Monitor() = default;

  /// Called on rank 0 alone, after each update and from `Engine::record`. It must not call the
  /// engine.
  virtual void write(std::span<const Measurement> measurements) = 0;
};

}  // namespace tessera
