#include "offload/host/arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "offload/host/align.h"

namespace tessera::offload {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

bool is_in_memory(void* address) {
  unsigned char state = 0;
  void* page = static_cast<std::byte*>(address) - misalignment(address, getpagesize());
  return mincore(page, 1, &state) == 0 && (state & 1) != 0;
}

TEST(Arena, KeepsRandomBlocksApartAndMergesThemAgain) {
  Arena arena(64 * kMebibyte);
  std::mt19937 random(1);
  std::vector<std::span<uint8_t>> blocks;
  const auto free_one = [&] {
    std::swap(blocks[random() % blocks.size()], blocks.back());
    const std::span<uint8_t> block = blocks.back();
    EXPECT_EQ(std::ranges::count(block, block.size() % 251), std::ssize(block));
    arena.free(block.data(), random() % 2 == 0 ? Arena::Pages::keep : Arena::Pages::release);
    blocks.pop_back();
  };
  for (int round = 0; round < 2000; ++round) {
    const size_t bytes = 1 + random() % 20'000;
    auto* block = static_cast<uint8_t*>(arena.allocate(static_cast<int64_t>(bytes)));
    ASSERT_TRUE(arena.contains(block) && misalignment(block, Arena::kAlignment) == 0);
    std::ranges::fill(blocks.emplace_back(block, bytes), bytes % 251);
    while (!blocks.empty() && random() % 5 < 2) free_one();
    if (round % 100 == 0) arena.release();
  }
  while (!blocks.empty()) free_one();
  EXPECT_EQ(arena.live_bytes(), 0);
  EXPECT_NE(arena.allocate(63 * kMebibyte), nullptr);
}

TEST(Arena, ServesNothingPastItsCapacity) {
  Arena arena(4 * kMebibyte);
  EXPECT_NE(arena.allocate(3 * kMebibyte), nullptr);
  for (const int64_t bytes : {kMebibyte, INT64_MAX, int64_t{-1}}) {
    EXPECT_EQ(arena.allocate(bytes), nullptr);
  }
  EXPECT_FALSE(arena.contains(&arena) || arena.contains(nullptr));
  EXPECT_EQ(Arena(0).allocate(1), nullptr);
}

TEST(Arena, KeepsNoPagesForAPlaceThatALargeBlockTookOnce) {
  Arena arena(128 * kMebibyte);
  const auto take = [&](int64_t bytes) { return std::memset(arena.allocate(bytes), 1, bytes); };
  void* hole = take(30 * kMebibyte);
  take(kMebibyte);
  arena.free(hole);
  EXPECT_TRUE(is_in_memory(hole));
  for (const bool again : {false, true}) {
    auto* large = static_cast<std::byte*>(take(40 * kMebibyte));
    EXPECT_FALSE(is_in_memory(hole));
    arena.free(large);
    EXPECT_EQ(is_in_memory(large + 20 * kMebibyte), again);
  }
}

TEST(Arena, TrimsOnlyWhatWasNotNeededOfLate) {
  Arena arena(64 * kMebibyte);
  const auto use = [&](int64_t bytes) {
    void* block = std::memset(arena.allocate(bytes), 1, bytes);
    arena.free(block);
    arena.trim();
    return static_cast<std::byte*>(block);
  };
  std::byte* first = use(16 * kMebibyte);
  EXPECT_TRUE(is_in_memory(first + 15 * kMebibyte));
  EXPECT_EQ(use(3 * kMebibyte), first);
  EXPECT_TRUE(is_in_memory(first));
  EXPECT_FALSE(is_in_memory(first + 15 * kMebibyte));
  arena.release();
  EXPECT_FALSE(is_in_memory(first));
}

}  // namespace
}  // namespace tessera::offload
