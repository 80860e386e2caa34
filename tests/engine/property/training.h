#pragma once

#include "tests/engine/harness/reference.h"
#include "tests/engine/property/drawn_net.h"

// A draw's optimizers and schedule, stated once for an engine and once for plain LibTorch.
namespace tessera::testing {

Engine drawn_engine(const Draw& draw, const Leg& leg, const std::shared_ptr<DrawnNet>& model,
                    const World& world);

struct PlainRun {
  std::shared_ptr<DrawnNet> model;
  /// Of the main optimizer's gradients in each step; NaN where the step made no update.
  std::vector<double> norms;
};

enum class SumOrder { forward, backward };

/// The oracle: the whole run in one process, without tessera.
PlainRun train_plainly(const Draw& draw, SumOrder order);

}  // namespace tessera::testing
