#include "tests/engine/harness/forked.h"
#include "tests/engine/property/runs.h"

namespace tessera::testing {
namespace {

TEST(DrawnRuns, EndSoOnGpusToo) {
  // A process that has counted the GPUs cannot fork ranks that use them.
  const auto has_gpus = shared_with_forks<bool>();
  Forks(1, [&](const World& /*world*/) { *has_gpus = torch::cuda::is_available(); }).wait();
  if (!*has_gpus) GTEST_SKIP() << "no GPU";
  expect_all_to_hold(chosen_seeds(4), /*on_gpus=*/true);
}

}  // namespace
}  // namespace tessera::testing
