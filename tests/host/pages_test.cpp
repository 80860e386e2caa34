#include "offload/host/pages.h"

#include <gmock/gmock.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "tessera/error.h"
#include "tests/host/scratch.h"

namespace tessera::offload {
namespace {

// -1 if the range is not mapped.
int64_t bytes_in_core(std::byte* data, int64_t bytes) {
  std::vector<unsigned char> flags((bytes + getpagesize() - 1) / getpagesize());
  if (mincore(data, bytes, flags.data()) != 0) return -1;
  return std::count_if(flags.begin(), flags.end(), [](int f) { return f & 1; }) * getpagesize();
}

TEST(Pages, AreZeroedAlignedAndRoundedToAPage) {
  for (const auto& [asked, given] :
       {std::pair{0, 0}, {1, 4096}, {4096, 4096}, {(3 << 20) + 1, (3 << 20) + 4096}}) {
    const Pages pages(asked);
    EXPECT_EQ(pages.size(), given);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(pages.data()) % 4096, 0);
    EXPECT_EQ(std::count(pages.data(), pages.data() + given, std::byte{0}), given);
  }
}

TEST(Pages, AreResidentOnlyOnceTouchedAndGoBackToTheSystem) {
  constexpr int64_t kBytes = 9 << 20;
  Pages pages(kBytes);
  std::byte* data = pages.data();
  EXPECT_EQ(bytes_in_core(data, kBytes), 0);
  std::memset(data, 1, kBytes);
  EXPECT_EQ(bytes_in_core(data, kBytes), kBytes);
  pages = Pages(0);
  EXPECT_EQ(bytes_in_core(data, kBytes), -1);
}

TEST(Pages, OutliveTheObjectTheyWereMovedFrom) {
  const Pages moved = [] {
    Pages first(100);
    first.data()[99] = std::byte{7};
    return Pages(std::move(first));
  }();
  EXPECT_EQ(moved.data()[99], std::byte{7});
}

TEST(Pages, NameTheSizeThatCannotBeMapped) {
  for (const int64_t bytes : {int64_t{1} << 59, INT64_MAX, int64_t{-1}}) {
    EXPECT_THAT(test::message_of<Error>([&] { const Pages pages(bytes); }),
                testing::HasSubstr(std::to_string(bytes) + " bytes"));
  }
}

TEST(Pages, LockWithinTheLimitAndReportFailurePastIt) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "sanitizers turn mlock into a no-op";
#endif
  const auto lock_under_limit = [](rlim_t limit_bytes) {
    const rlimit limit{limit_bytes, limit_bytes};
    setrlimit(RLIMIT_MEMLOCK, &limit);
    constexpr uid_t kNobody = 65534;
    if (geteuid() == 0 && setuid(kNobody) != 0) _exit(2);  // The limit does not bind root.
    Pages pages(64 << 10);
    if (!pages.lock()) _exit(1);
    _exit(bytes_in_core(pages.data(), pages.size()) == pages.size() ? 0 : 3);
  };
  EXPECT_EXIT(lock_under_limit(64 << 10), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(lock_under_limit(4 << 10), testing::ExitedWithCode(1), "");
}

TEST(Pages, PreferANodeThatExistsAndIgnoreOthers) {
  Pages pages(1 << 16);
  int policy = -1;
  const auto query = [&] {
    return syscall(SYS_get_mempolicy, &policy, nullptr, 0L, pages.data(), long{MPOL_F_ADDR});
  };
  for (const int node : {-1, 1023, 1 << 20}) pages.prefer_node(node);
  unsigned node = 0;
  if (query() != 0 || getcpu(nullptr, &node) != 0) GTEST_SKIP() << "no NUMA policies here";
  EXPECT_EQ(policy, MPOL_DEFAULT);
  pages.prefer_node(static_cast<int>(node));
  query();
  EXPECT_EQ(policy, MPOL_PREFERRED);
}

}  // namespace
}  // namespace tessera::offload
