#include "offload/host/limits.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "offload/host/pages.h"
#include "tests/host/scratch.h"

namespace tessera::offload {
namespace {

class Limits : public testing::Test, protected test::Scratch {
 protected:
  Limits() { put("proc/meminfo", "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable:   1000 kB\n"); }
  int64_t available() const { return available_host_bytes(path()); }
};

TEST_F(Limits, MemoryIsWhatTheKernelCallsAvailable) {
  EXPECT_EQ(available(), 1024000);
  put("proc/self/cgroup", "0::/\n");
  put("sys/fs/cgroup/memory.max", "9000000\n");
  EXPECT_EQ(available(), 1024000);
  EXPECT_EQ(available_host_bytes(path() / "nothing"), INT64_MAX);
}

TEST_F(Limits, MemoryHonoursAnAncestorCgroupAndCountsItsCacheAsFree) {
  put("proc/self/cgroup", "0::/job:1/task\n");
  put("sys/fs/cgroup/job:1/task/memory.max", "max\n");
  put("sys/fs/cgroup/job:1/memory.max", "5000\n");
  put("sys/fs/cgroup/job:1/memory.current", "4000\n");
  put("sys/fs/cgroup/job:1/memory.stat",
      "file 1500\nshmem 500\ninactive_file 700\nactive_file 300\n");
  EXPECT_EQ(available(), 2000);
  put("sys/fs/cgroup/job:1/task/memory.high", "1500\n");
  EXPECT_EQ(available(), 1500);
  put("sys/fs/cgroup/job:1/task/memory.current", "1600\n");
  EXPECT_EQ(available(), 0);
}

TEST_F(Limits, MemoryHonoursVersionOneInAContainerThatSeesOnlyItsOwnCgroup) {
  put("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n");
  put("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(available(), 1024000);
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  put("sys/fs/cgroup/memory/memory.stat",
      "inactive_file 1\ntotal_inactive_file 600\ntotal_active_file 30\n");
  EXPECT_EQ(available(), 1630);
}

TEST_F(Limits, CoresAreTheAffinityMaskWithinTheQuotaRoundedUp) {
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  const int all = CPU_COUNT(&mask);
  put("proc/self/cgroup", "2:cpu,cpuacct:/old\n0::/job/task\n");
  put("sys/fs/cgroup/job/task/cpu.max", "max 100000\n");
  put("sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_cores(path()), all);
  put("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(usable_cores(path()), 1);
  put("sys/fs/cgroup/job/cpu.max", "150000 100000\n");
  EXPECT_EQ(usable_cores(path()), std::min(all, 2));
  put("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(usable_cores(path()), 1);
}

TEST_F(Limits, NumaNodeIsFoundUnderEachSpellingOfABusId) {
  put("sys/bus/pci/devices/0000:3b:00.0/numa_node", "1\n");
  put("sys/bus/pci/devices/0000:00:04.0/numa_node", "-1\n");
  for (const char* id : {"0000:3b:00.0", "0000:3B:00.0", "00000000:3B:00.0"}) {
    EXPECT_EQ(numa_node_of_pci(id, path()), 1) << id;
  }
  EXPECT_EQ(numa_node_of_pci("0000:00:04.0", path()), std::nullopt);
  EXPECT_EQ(numa_node_of_pci("0000:ff:00.0", path()), std::nullopt);
}

TEST_F(Limits, DiskSpaceOfAMissingFolderIsThatOfItsNearestParent) {
  const auto expect_space = [](const std::filesystem::path& missing, const char* parent) {
    struct statvfs disk {};
    ASSERT_EQ(statvfs(parent, &disk), 0);
    const auto expected = static_cast<double>(disk.f_bavail * disk.f_frsize);
    // Other processes use the disk too.
    EXPECT_NEAR(free_disk_bytes(missing), expected, expected / 10);
  };
  expect_space(path() / "not/yet", path().c_str());
  expect_space("not/yet", ".");
  expect_space("/proc/not/yet", "/proc");
}

TEST_F(Limits, ResidentMemoryFollowsUseAndThePeakStays) {
  constexpr int64_t kBytes = 64 << 20;
  const int64_t before = resident_bytes();
  Pages pages(kBytes);
  std::memset(pages.data(), 1, kBytes);
  const int64_t during = resident_bytes();
  EXPECT_GT(during, before + kBytes * 0.9);
  pages = Pages(0);
  EXPECT_LT(resident_bytes(), during - kBytes * 0.9);
  EXPECT_GT(peak_resident_bytes(), before + kBytes * 0.9);
  EXPECT_GT(peak_resident_bytes(getpid()), before + kBytes * 0.9);
  EXPECT_EQ(peak_resident_bytes(INT32_MAX), 0);  // Above every process id.
}

}  // namespace
}  // namespace tessera::offload
