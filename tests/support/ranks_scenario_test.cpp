#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <stdexcept>

#include "tests/support/ranks.h"

namespace tessera::testing {
namespace {

using ::testing::HasSubstr;

const Scenario kFiveEndings("five_endings", [](const std::string& argument) {
  std::printf("%s from %d of %d\n", argument.c_str(), rank(), world_size());
  if (rank() == 1) throw std::runtime_error("out of luck");
  if (rank() == 2) std::raise(SIGKILL);
  if (rank() == 3) pause();
  EXPECT_NE(rank(), 4);
});

const Scenario kHang("hang", [](const std::string& /*argument*/) { pause(); });

TEST(Scenario, ReportsHowEachRankEnded) {
  const auto outcomes = kFiveEndings.run({.ranks = 5, .argument = "hello", .stalled = {3}});
  ASSERT_EQ(outcomes.size(), 5);
  EXPECT_EQ(outcomes[0].exit_code, 0);
  EXPECT_THAT(outcomes[0].output, HasSubstr("hello from 0 of 5"));
  EXPECT_EQ(outcomes[1].exit_code, 1);
  EXPECT_THAT(outcomes[1].output, HasSubstr("out of luck"));
  EXPECT_EQ(outcomes[2].signal, SIGKILL);
  EXPECT_FALSE(outcomes[2].stopped);
  EXPECT_THAT(outcomes[2].output, HasSubstr("hello from 2 of 5"));
  EXPECT_TRUE(outcomes[3].stopped);
  EXPECT_EQ(outcomes[4].exit_code, 1);
}

TEST(Scenario, StopsRanksThatOutlastTheTimeOut) {
  const auto outcomes = kHang.run({.ranks = 1, .timeout = std::chrono::milliseconds(100)});
  EXPECT_TRUE(outcomes.at(0).stopped);
}

TEST(TemporaryFolder, GoesWithItsContents) {
  std::filesystem::path file;
  {
    const TemporaryFolder folder;
    file = folder.path() / "file";
    std::ofstream(file) << "text";
    ASSERT_TRUE(std::filesystem::exists(file));
  }
  EXPECT_FALSE(std::filesystem::exists(file.parent_path()));
}

}  // namespace
}  // namespace tessera::testing
