#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <memory>

#include "offload/array.h"
#include "tests/support/ranks.h"

namespace tessera::offload {
namespace {

bool is_mapped_in_a_child(void* page) {
  const pid_t child = fork();
  if (child == 0) _exit(msync(page, 1, MS_ASYNC) == 0 ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  return status != 0;
}

TEST(AFork, TakesTheWeightsAlongButNoBufferThatADiskMayBeFilling) {
  const testing::TemporaryFolder folder;
  const Range all{0, 4096};
  OffloadContext context({.chunk_numel = all.size()});
  const Array weights(context, MemoryKind::weights, {}, at::kFloat, all);
  const auto file = std::make_shared<SwapFile>(SwapOptions{.folder = folder.path()});
  Array masters(context, MemoryKind::masters, {.file = file}, at::kFloat, all);
  Lease lease = masters.lease(all, Access::read, at::kCPU);
  EXPECT_FALSE(is_mapped_in_a_child(lease[all].data_ptr()));
  EXPECT_TRUE(is_mapped_in_a_child(weights[all].data_ptr()));
  lease.finish();
  context.drain();
}

}  // namespace
}  // namespace tessera::offload
