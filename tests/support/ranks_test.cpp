// Runs on every rank of a launch.

#include "tests/support/ranks.h"

#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <fstream>
#include <thread>

namespace tessera::testing {
namespace {

TEST(Ranks, HaveOneThreadEach) { EXPECT_EQ(at::get_num_threads(), 1); }

TEST(Ranks, MeetInASharedFolderUnderDistinctNumbers) {
  const auto folder = TemporaryFolder::shared();
  std::ofstream(folder.path() / std::to_string(rank())).close();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  for (int peer = 0; peer < world_size(); ++peer) {
    while (!std::filesystem::exists(folder.path() / std::to_string(peer))) {
      ASSERT_TRUE(std::chrono::steady_clock::now() < deadline) << "no sign of rank " << peer;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
  EXPECT_TRUE(std::filesystem::is_empty(TemporaryFolder::shared().path()));
}

// CMakeLists.txt runs this one by itself, to see the launch report it and fail.
TEST(Ranks, DISABLED_FailOnTheLastRankOnly) { EXPECT_NE(rank(), world_size() - 1); }

}  // namespace
}  // namespace tessera::testing
