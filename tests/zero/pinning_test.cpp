#include <gmock/gmock.h>
#include <sys/resource.h>

#include "offload/memory_tracker.h"
#include "tests/support/simulated_device.h"

namespace tessera::offload {
namespace {

// F28. Where the system's limit on locked memory is lower, the report must say that too.
TEST(PinnedMemory, HasItsExactSizeAndIsReportedAsItIs) {
  for (const int64_t bytes : {int64_t{129} << 10, int64_t{129} << 20}) {
    std::string notices;
    const auto tracker = std::make_shared<MemoryTracker>(
        [&](LogLevel /*level*/, std::string_view line) { notices += line; });
    at::Tensor shard = tracker->allocate_pinned(MemoryKind::weights, testing::simulated_device(),
                                                at::kByte, bytes);
    EXPECT_EQ(tracker->report().of(MemoryKind::weights, MemoryTier::host).bytes, bytes);
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur > 2 * static_cast<rlim_t>(bytes) || notices.empty()) {
      EXPECT_EQ(tracker->report().pinned_bytes, (bytes + 4095) / 4096 * 4096);
    } else {
      EXPECT_THAT(notices, ::testing::HasSubstr("ulimit -l"));
      EXPECT_EQ(tracker->report().pinned_bytes, 0);
    }
    shard.reset();
    EXPECT_EQ(tracker->report().pinned_bytes, 0);
  }
}

}  // namespace
}  // namespace tessera::offload
