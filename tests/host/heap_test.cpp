#include "offload/host/heap.h"

#include <gtest/gtest.h>

#include <vector>

#include "offload/host/limits.h"

namespace tessera::offload {
namespace {

TEST(Heap, GivesItsHolesBackOnceTheProcessHasGrown) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "sanitizers bring a malloc of their own";
#endif
  constexpr int64_t kBlockBytes = 64 << 10;
  std::vector<std::vector<char>> blocks(2048, std::vector<char>(kBlockBytes, 1));
  int64_t freed = 0;
  for (size_t i = 0; i < blocks.size(); i += 2) {
    blocks[i] = std::vector<char>();
    freed += kBlockBytes;
  }
  const int64_t before = resident_bytes();
  trim_heap_after(freed);
  EXPECT_GT(before - resident_bytes(), freed / 2);
}

}  // namespace
}  // namespace tessera::offload
