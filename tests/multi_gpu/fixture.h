#pragma once

#include <torch/cuda.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "tests/bundle/protocol.h"
#include "tests/engine/harness/modes.h"
#include "tests/support/shared_gpus.h"
#include "tests/support/simulated_device.h"

// These tests train on real GPUs, which exchange over NCCL. To try them without one, set
// TESSERA_REHEARSAL=simulated.
namespace tessera::testing {

using bundle::Figure;
using bundle::sized;

inline Place place() {
  return bundle::rehearsal() == bundle::Rehearsal::simulated ? Place::late : Place::gpu;
}

inline at::Device device() { return Mode{.place = place()}.device(); }

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (place() == Place::gpu && torch::cuda::device_count() == 0) GTEST_SKIP() << "no GPU";
    let_ranks_share_gpus(rank(), world_size());
  }
};

/// A mode's row in the results.
inline std::string row_of(const Mode& mode) {
  const std::array offloads = {"", ", CPU offload", ", NVMe offload"};
  return c10::str("stage ", mode.stage, offloads.at(static_cast<size_t>(mode.offload)));
}

/// Every rank expects it to hold, and the first adds it to the results.
inline void expect_to_hold(const Figure& figure) {
  if (rank() == 0) figure.print();
  EXPECT_TRUE(figure.holds()) << figure.row << ": " << figure.column << " is " << figure.value;
}

/// Undoes the tiny units of `Mode`.
inline std::vector<std::string> default_units() {
  return {"tessera.unit_size=null", "zero_optimization.stage3_param_persistence_threshold=null"};
}

}  // namespace tessera::testing
