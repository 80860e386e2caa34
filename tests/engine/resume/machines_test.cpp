#include <sched.h>
#include <unistd.h>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

constexpr int kCannotRename = 77;

/// With the argument "apart", each rank has a host name of its own.
const Scenario kNodeLocal("node_local", [](const std::string& argument) {
  const std::string host = c10::str("127.0.0.", 1 + rank());
  if (argument == "apart" &&
      (unshare(CLONE_NEWUTS) != 0 || sethostname(host.data(), host.size()) != 0)) {
    _exit(kCannotRename);
  }
  Mode().engine(seeded<Mlp>(0), {"checkpoint.use_node_local_storage=true"});
});

TEST(NodeLocalStorage, IsRefusedAtTheStartOnSeveralMachinesOnly) {
  for (const RankOutcome& outcome : kNodeLocal.run()) {
    EXPECT_EQ(outcome.exit_code, 0) << outcome.output;
  }
  for (const RankOutcome& outcome : kNodeLocal.run({.argument = "apart"})) {
    if (outcome.exit_code == kCannotRename) GTEST_SKIP() << "needs root";
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_THAT(outcome.output, HasSubstr("use_node_local_storage is not supported on several"));
  }
}

}  // namespace
}  // namespace tessera::testing
