#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tessera::trainer {

/// While it lives, a loss of LibTorch's that gets fp32 and 16-bit tensors on this thread computes
/// in fp32. By themselves, `mse_loss` and `huber_loss` throw in backward for such a pair,
/// `binary_cross_entropy` throws at once, and `soft_margin_loss` rounds.
class LossAutocast {
 public:
  /// It does nothing for an fp32 model.
  explicit LossAutocast(c10::ScalarType model_dtype);
  LossAutocast(const LossAutocast&) = delete;
  LossAutocast& operator=(const LossAutocast&) = delete;
  /// Restores its own dispatch key alone, since a step leaves one for a pending update.
  ~LossAutocast();

 private:
  c10::impl::LocalDispatchKeySet before_ = c10::impl::tls_local_dispatch_key_set();
};

}  // namespace tessera::trainer
