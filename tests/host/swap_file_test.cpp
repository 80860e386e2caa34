#include "offload/host/swap_file.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <tuple>
#include <vector>

#include "offload/host/pages.h"
#include "tessera/error.h"
#include "tests/host/scratch.h"

namespace tessera::offload {
namespace {

namespace fs = std::filesystem;
using test::message_of;
using test::random_bytes;
using testing::AllOf;
using testing::HasSubstr;
using Bytes = std::vector<std::byte>;

Bytes read_back(SwapFile& file, int64_t offset, size_t count) {
  Bytes bytes(count, std::byte{0xff});
  file.read(offset, bytes);
  return bytes;
}

// This process's descriptor of a file in `folder`, or -1.
int descriptor_in(const fs::path& folder) {
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (fs::read_symlink(entry, closed).parent_path() == fs::canonical(folder)) {
      return std::stoi(entry.path().filename());
    }
  }
  return -1;
}

class Swap : public testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  void SetUp() override {
    const std::string way = SwapFile(options, means).describe();
    if ((means.io_uring && way.starts_with("threads")) ||
        (means.direct && way.find("O_DIRECT") == std::string::npos)) {
      GTEST_SKIP() << "this system allows only " << way;
    }
  }

  void expect_round_trip(size_t count) const {
    SwapFile file(options, means);
    const Bytes bytes = random_bytes(count, 1);
    const int64_t offset = file.reserve(std::ssize(bytes));
    file.write(offset, bytes);
    EXPECT_TRUE(read_back(file, offset, count) == bytes);
  }

  test::Scratch scratch;
  SwapOptions options{.folder = scratch.path() / "new/folder", .block_bytes = 16 << 10};
  SwapMeans means{.io_uring = std::get<0>(GetParam()), .direct = std::get<1>(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(, Swap, testing::Combine(testing::Bool(), testing::Bool()),
                         [](const auto& way) {
                           return std::string(std::get<0>(way.param) ? "Uring" : "Threads") +
                                  (std::get<1>(way.param) ? "Direct" : "Buffered");
                         });

TEST_P(Swap, DescribesTheWayInUse) {
  const SwapFile file(options, means);
  EXPECT_THAT(file.describe(), AllOf(HasSubstr(means.io_uring ? "io_uring" : "threads"),
                                     HasSubstr(means.direct ? "O_DIRECT" : "buffered")));
  EXPECT_EQ((fcntl(descriptor_in(options.folder), F_GETFL) & O_DIRECT) != 0, means.direct);
}

TEST_P(Swap, ReservesAlignedAllocatedRegionsOfZeros) {
  SwapFile file(options, means);
  EXPECT_EQ(file.reserve(1), 0);
  EXPECT_EQ(file.reserve(0), 4096);
  EXPECT_EQ(file.reserve(1 << 20), 4096);
  EXPECT_TRUE(read_back(file, 0, 4096 + (1 << 20)) == Bytes(4096 + (1 << 20)));
  struct stat status {};
  ASSERT_EQ(fstat(descriptor_in(options.folder), &status), 0);
  EXPECT_GE(status.st_blocks * 512, 1 << 20);
}

TEST_P(Swap, MatchesAnArrayAtAnyOffsetSizeAndAddress) {
  constexpr int64_t kBytes = 256 << 10;
  SwapFile file(options, means);
  Bytes expected(kBytes);
  file.reserve(kBytes);
  const Pages memory(2 * kBytes);
  std::mt19937 random(2);
  const auto draw = [&](int64_t most) {
    const auto value = static_cast<int64_t>(random() % (most + 1));
    return random() % 2 == 0 ? value : value - value % SwapFile::kAlignment;
  };
  for (int i = 0; i < 200; ++i) {
    const int64_t offset = draw(kBytes);
    const int64_t count =
        draw(i % 3 == 0 ? std::min<int64_t>(kBytes - offset, 5000) : kBytes - offset);
    const std::span<std::byte> buffer(memory.data() + draw(kBytes), count);
    std::ranges::copy(random_bytes(count, i), buffer.begin());
    if (i % 2 == 0) {
      file.write(offset, buffer);
      std::ranges::copy(buffer, expected.begin() + offset);
    } else {
      file.read(offset, buffer);
      ASSERT_TRUE(std::equal(buffer.begin(), buffer.end(), expected.begin() + offset)) << i;
    }
  }
  EXPECT_TRUE(read_back(file, 0, kBytes) == expected);
}

TEST_P(Swap, RoundTripsUnderEveryAioSetting) {
  for (int bits = 0; bits < 32; ++bits) {
    SCOPED_TRACE(bits);
    options.block_bytes = bits & 1 ? 5000 : INT64_MAX;
    options.queue_depth = bits & 2 ? 1 : 5;
    options.threads = bits & 4 ? 1 : 3;
    options.single_submit = bits & 8;
    options.overlap_events = bits & 16;
    expect_round_trip(200'001);
  }
}

TEST_P(Swap, RoundTripsMoreThanItStagesAtOnce) {
  options.block_bytes = 1 << 20;
  expect_round_trip((17 << 20) + 3);
}

TEST_P(Swap, CompletesShortTransfers) {
  means.max_transfer_bytes = 12 << 10;
  expect_round_trip(300'001);
}

TEST_P(Swap, CompletesTransfersThatSignalsInterrupt) {
  struct sigaction interrupt {};
  interrupt.sa_handler = [](int) {};
  struct sigaction before {};
  sigaction(SIGALRM, &interrupt, &before);
  const itimerval often{{0, 200}, {0, 200}};
  const itimerval never{};
  setitimer(ITIMER_REAL, &often, nullptr);
  EXPECT_NO_THROW(expect_round_trip(4 << 20));
  setitimer(ITIMER_REAL, &never, nullptr);
  sigaction(SIGALRM, &before, nullptr);
}

TEST_P(Swap, NamesTheFolderWhenTheDiskIsFullAndWorksAfterwards) {
  options.threads = 2;
  SwapFile file(options, means);
  const Bytes bytes = random_bytes(1 << 20, 3);
  file.reserve(1 << 20);
  std::vector<std::string> messages;
  {
    const test::FullDisk full(100 << 10);  // Inside a block.
    messages.push_back(message_of<FileError>([&] { file.reserve(1 << 20); }));
    messages.push_back(message_of<FileError>([&] { file.write(0, Bytes(1 << 20, std::byte{9})); }));
  }
  EXPECT_THAT(messages, testing::Each(AllOf(HasSubstr(options.folder), HasSubstr("free space"))));
  EXPECT_EQ(file.reserve(1), 1 << 20);
  file.write(0, bytes);
  EXPECT_TRUE(read_back(file, 0, bytes.size()) == bytes);
}

TEST_P(Swap, ReportsAFileThatEndsEarly) {
  SwapFile file(options, means);
  file.reserve(1 << 20);
  ASSERT_EQ(ftruncate(descriptor_in(options.folder), 100 << 10), 0);
  EXPECT_THAT(message_of<FileError>([&] { read_back(file, 0, 1 << 20); }),
              AllOf(HasSubstr("cannot read"), HasSubstr(options.folder)));
}

TEST_P(Swap, KeepsThreadsApartEvenWithinOnePage) {
  options.threads = 2;
  for (const int64_t count : {1000, 50'001}) {
    SwapFile file(options, means);
    file.reserve(4 * count);
    std::vector<std::jthread> threads(4);
    for (int t = 0; t < 4; ++t) {
      threads[t] = std::jthread([&, t] {
        for (int round = 0; round < 20; ++round) {
          const Bytes bytes = random_bytes(count, 100 * t + round);
          file.write(t * count, bytes);
          file.reserve(1);
          ASSERT_TRUE(read_back(file, t * count, count) == bytes);
        }
      });
    }
  }
}

TEST_P(Swap, LeavesNothingInThePageCache) {
  constexpr int64_t kBytes = 2 << 20;
  SwapFile file(options, means);
  if (file.describe().ends_with("host memory")) GTEST_SKIP() << file.describe();
  file.write(file.reserve(kBytes), random_bytes(kBytes, 4));
  read_back(file, 0, kBytes / 4);
  void* mapped = mmap(nullptr, kBytes, PROT_READ, MAP_SHARED, descriptor_in(options.folder), 0);
  std::vector<unsigned char> cached(kBytes / getpagesize());
  ASSERT_EQ(mincore(mapped, kBytes, cached.data()), 0);
  munmap(mapped, kBytes);
  // Dropping is advice: a page that the kernel is busy with may stay.
  EXPECT_LT(std::ranges::count(cached, 1), std::ssize(cached) / 8);
}

TEST_P(Swap, LeavesNothingBehindAfterAKill) {
  const auto swap_and_die = [&] {
    SwapFile file(options, means);
    file.write(file.reserve(1 << 20), random_bytes(1 << 20, 5));
    std::raise(SIGKILL);
  };
  fs::remove(options.folder);
  EXPECT_EXIT(swap_and_die(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_TRUE(fs::is_empty(options.folder));
}

TEST(SwapRefusal, NamesBadOptionsFoldersAndRanges) {
  const test::Scratch scratch;
  const auto opening = [](const SwapOptions& options) {
    return [options] { const SwapFile file(options); };
  };
  EXPECT_THAT(message_of<UsageError>(opening({})), HasSubstr("nvme_path"));
  EXPECT_THAT(message_of<UsageError>(opening({.folder = scratch.path(), .queue_depth = 0})),
              HasSubstr("queue_depth (0)"));
  const fs::path under_a_file = scratch.put("file", "") / "swap";
  EXPECT_THAT(message_of<FileError>(opening({.folder = under_a_file})), HasSubstr(under_a_file));

  SwapFile file({.folder = scratch.path()});
  file.reserve(4096);
  EXPECT_THROW(file.reserve(-1), UsageError);
  EXPECT_THROW(file.reserve(INT64_MAX), UsageError);
  for (const int64_t offset : {int64_t{-1}, int64_t{4096}, INT64_MAX}) {
    EXPECT_THROW(file.write(offset, Bytes(1)), UsageError);
  }
}

}  // namespace
}  // namespace tessera::offload
