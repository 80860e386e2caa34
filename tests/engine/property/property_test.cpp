#include "tests/engine/harness/forked.h"
#include "tests/engine/harness/parity.h"
#include "tests/engine/property/runs.h"

namespace tessera::testing {
namespace {

TEST(DrawnRuns, EndAsPlainLibTorchDoesWhereverTheyResume) { expect_all_to_hold(chosen_seeds(40)); }

/// The first leg alone, to its end. Returns a hash of its weights, and its norms.
std::pair<size_t, Norms> run_with_overlap(Draw draw, bool overlap) {
  const auto result = shared_with_forks<std::pair<size_t, Norms>>();
  draw.before.settings.push_back(c10::str("tessera.overlap_update=", overlap ? "true" : "false"));
  EXPECT_TRUE(run_leg(draw, draw.before, 0, [&](Engine& engine, DrawnNet& model) {
    train_until(draw, engine, model, 0, {draw.steps, 0}, result->second);
    std::string bytes;
    for (const at::Tensor& each : engine.state_dict({.rank0_only = true}).values()) {
      bytes.append(static_cast<const char*>(each.contiguous().const_data_ptr()), each.nbytes());
    }
    if (engine.rank() == 0) result->first = std::hash<std::string>()(bytes);
  }));
  return *result;
}

TEST(DrawnRuns, AreTheSameToTheBitWithAndWithoutOverlap) {
  const uint64_t first = from_environment("TESSERA_FIRST_DRAW", 0);
  for (uint64_t seed = first; seed < first + from_environment("TESSERA_DRAWS", 40) / 4; ++seed) {
    Draw draw(seed);
    Mode& mode = draw.before.mode;
    mode.stage = std::max(mode.stage, 1);
    mode.place = seed % 2 == 0 ? Place::late : Place::early;
    if (mode.offload == Offload::none) mode.offload = Offload::cpu;
    SCOPED_TRACE(draw.describe());
    const auto [weights, norms] = run_with_overlap(draw, true);
    const auto [expected_weights, expected_norms] = run_with_overlap(draw, false);
    EXPECT_EQ(weights, expected_weights);
    EXPECT_THAT(norms, ::testing::Pointwise(::testing::NanSensitiveDoubleNear(0), expected_norms));
  }
}

// Each has a scalar parameter, whose opaque optimizer stepped on the host before the checkpoint.
TEST(DrawnRuns, MoveEvenScalarStateToAnAccelerator) { expect_all_to_hold({117, 233}); }

TEST(DrawnRuns, FailIfTheEngineTrainsOtherwise) {
  Draw draw(0);
  draw.after.settings.emplace_back("gradient_clipping=1e-3");
  ::testing::internal::CaptureStdout();
  const bool held = holds(draw);
  EXPECT_THAT(::testing::internal::GetCapturedStdout(), HasSubstr("it is off by"));
  EXPECT_FALSE(held);
}

}  // namespace
}  // namespace tessera::testing
