#include "engine/loss_scaler.h"

#include <algorithm>
#include <limits>

namespace tessera {

void LossScaler::after_clean_update() {
  if (!settings_.dynamic) return;
  if (settings_.consecutive_hysteresis) state.credit = settings_.hysteresis;
  // DeepSpeed's first window after an overflow is one update longer than the others.
  const int64_t counted = ++state.clean_updates - (settings_.grad_scaler ? 0 : 1);
  if (counted == 0 || counted % settings_.window != 0) return;
  state.credit = settings_.hysteresis;
  if (2 * state.scale <= std::numeric_limits<float>::max()) state.scale *= 2;
}

bool LossScaler::after_overflow() {
  if (!settings_.dynamic) return true;
  state.clean_updates = 0;
  if (settings_.grad_scaler) {
    state.scale /= 2;
  } else if (state.credit > 1) {
    --state.credit;
  } else if (state.scale > settings_.minimum) {
    state.scale = std::max(state.scale / 2, settings_.minimum);
  } else {
    return false;
  }
  return true;
}

}  // namespace tessera
