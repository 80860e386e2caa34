#pragma once

#include <cstdint>

#include "engine/config/settings.h"

namespace tessera {

/// DeepSpeed's loss scale, or under autocast that of torch's GradScaler.
class LossScaler {
 public:
  struct State {
    double scale = 1;
    int64_t credit = 0;  ///< Overflows that it takes to lower the scale.
    int64_t clean_updates = 0;
  };

  explicit LossScaler(const config::LossScaleSettings& settings)
      : state{settings.initial, settings.hysteresis}, settings_(settings) {}

  void after_clean_update();
  /// False if the scale should fall and is at its minimum.
  bool after_overflow();

  State state;

 private:
  config::LossScaleSettings settings_;
};

}  // namespace tessera
