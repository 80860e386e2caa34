// The main of a test program whose tests run on every rank: PROGRAM [--ranks N] [GoogleTest flags].

#include <ATen/Parallel.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "integrations/launch/launch.h"
#include "tests/support/ranks.h"

namespace tessera::testing {
namespace {

class RankFailurePrinter final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override {
    test_ = std::string(test.test_suite_name()) + "." + test.name();
  }

  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (!result.failed()) return;
    std::printf("[ rank %d   ] %s fails\n", rank(), test_.c_str());
    // On rank 0 the usual printer comes next, and gives the details.
    if (rank() != 0) {
      std::printf("%s:%d: %s\n",
                  result.file_name() != nullptr ? result.file_name() : "unknown file",
                  result.line_number(), result.message());
    }
    std::fflush(stdout);
  }

  std::string test_;
};

int run_this_rank(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  at::set_num_threads(1);
  // Left at 0 it comes from the clock, and ranks would shuffle their tests differently.
  if (GTEST_FLAG_GET(random_seed) == 0) GTEST_FLAG_SET(random_seed, 1);
  auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
  auto* progress = listeners.Release(listeners.default_result_printer());
  listeners.Append(new RankFailurePrinter);
  if (rank() == 0) {
    listeners.Append(progress);
  } else {
    delete progress;
    delete listeners.Release(listeners.default_xml_generator());
  }
  return RUN_ALL_TESTS();
}

int run_ranks(int ranks, const std::vector<std::string>& command) {
  const TemporaryFolder shared;
  setenv(TemporaryFolder::kSharedRootVariable, shared.path().c_str(), 1);
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  setenv("OMP_NUM_THREADS", "1", 1);
  return launch(ranks, command);
}

}  // namespace
}  // namespace tessera::testing

int main(int argc, char** argv) try {
  std::vector<std::string> command(argv, argv + argc);
  const auto flag = std::find(command.begin(), command.end(), "--ranks");
  if (flag == command.end()) return tessera::testing::run_this_rank(argc, argv);
  const int ranks = flag + 1 != command.end() ? std::atoi(flag[1].c_str()) : 0;
  if (ranks < 1) {
    std::fprintf(stderr, "usage: %s [--ranks N] [GoogleTest flags], with N from 1\n", argv[0]);
    return tessera::kExitRefused;
  }
  command.erase(flag, flag + 2);
  return tessera::testing::run_ranks(ranks, command);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return tessera::kExitFailed;
}
