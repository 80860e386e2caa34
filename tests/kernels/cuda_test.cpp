#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/passes.h"
#include "tessera/error.h"

namespace tessera::kernels::cuda {
namespace {

TEST(CudaGrid, CoversAJobOnceAndMovesAllButItsEndsAsVectors) {
  constexpr int64_t kShareNumel = kRounds * kBlockThreads * kPackNumel;
  const std::vector<Floats> memory(kShareNumel);
  for (int offset = 0; offset < kPackNumel; ++offset) {
    for (int64_t numel = 2 * kShareNumel - 4; numel <= 2 * kShareNumel + 1; ++numel) {
      const float* values = &memory[0].lane[offset];
      const Table table = tabulate(std::vector<NormJob>{{{values}, numel}});
      std::vector<int> visits(numel);
      int slow_packs = 0;
      for (int64_t block = 0; block < table.blocks; ++block) {
        const Share<NormJob> share({table.bytes.data(), table.jobs}, block);
        for (int thread = 0; thread < kBlockThreads; ++thread) {
          share.for_packs(thread, [&](Pack pack) {
            slow_packs += !is_one_vector(values, pack);
            for (int i = 0; i < pack.count; ++i) ++visits.at(pack.at + i);
          });
        }
      }
      EXPECT_EQ(visits, std::vector(numel, 1)) << offset << " " << numel;
      EXPECT_EQ(slow_packs, (offset != 0) + ((offset + numel) % kPackNumel != 0));
    }
  }
}

TEST(CudaLaunch, WithoutAGpuIsAnErrorAndUploadsOnlyALongTable) {
  if (can_run()) GTEST_SKIP() << "this machine has a GPU";
  int uploads = 0;
  const Context context{.allocate = {}, .upload = [&](std::span<const std::byte> /*table*/) {
                          ++uploads;
                          return nullptr;
                        }};
  const auto refused = testing::ThrowsMessage<Error>(testing::HasSubstr("update: CUDA could not"));
  EXPECT_THAT([&] { update(std::vector<UpdateJob>(20), context); }, refused);
  EXPECT_EQ(uploads, 0);
  EXPECT_THAT([&] { update(std::vector<UpdateJob>(2000), context); }, refused);
  EXPECT_EQ(uploads, 1);
}

}  // namespace
}  // namespace tessera::kernels::cuda
