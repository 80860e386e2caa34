#pragma once

#include "integrations/command/train/plan.h"
#include "tessera/trainer.h"

namespace tessera::training {

/// Saves what a checkpoint's tensors do not tell, and compares a resumed run with it.
class SameRunCheck : public TrainerCallback {
 public:
  /// Under LoRA, rank 0 reads all the base weights here, since no checkpoint has them.
  SameRunCheck(const Request& request, const Plan& plan, int rank);

  const Config& client_state() const { return state_; }
  void on_train_begin(Trainer& trainer) override;

 private:
  Config state_;
};

}  // namespace tessera::training
