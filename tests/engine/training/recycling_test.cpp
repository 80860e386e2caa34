#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <thread>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

TEST(Recycling, HoldsOnlyInsideAPassOnItsThreadAndCanBeTurnedOff) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "nothing is recycled there, so that the sanitizer sees every block";
#endif
  Engine engine = Mode().engine(seeded<Mlp>(0));
  const c10::DeleterFnPtr usual = c10::GetDefaultCPUAllocator()->raw_deleter();
  const auto deleter = [] { return torch::empty({1 << 20}).storage().data_ptr().get_deleter(); };
  EXPECT_NE(engine.forward(deleter), usual);
  EXPECT_EQ(deleter(), usual);
  engine.forward([&] { std::thread([&] { EXPECT_EQ(deleter(), usual); }).join(); });
  EXPECT_EQ(Mode().engine(seeded<Mlp>(0), {"tessera.recycle_memory=false"}).forward(deleter),
            usual);
}

TEST(Recycling, LetsTensorsAndBarePointersOutliveTheEngine) {
  constexpr size_t kBytes = 1 << 20;
  void* before = c10::GetCPUAllocator()->raw_allocate(kBytes);
  void* inside = nullptr;
  const at::Tensor kept = Mode().engine(seeded<Mlp>(0)).forward([&] {
    c10::GetCPUAllocator()->raw_deallocate(before);
    inside = c10::GetCPUAllocator()->raw_allocate(kBytes);
    return torch::arange(100'000);
  });
  c10::GetCPUAllocator()->raw_deallocate(std::memset(inside, 1, kBytes));
  EXPECT_TRUE(kept.resize_({200'000}).narrow(0, 0, 100'000).equal(torch::arange(100'000)));
}

TEST(Recycling, KeepsParityWhenGradientsAreLargeEnoughForIt) {
  for_each({.accumulations = {2}}, [](const Mode& mode) {
    const std::vector<int64_t> widths{7, 201, 203, 199, 3};
    const auto model = seeded<Mlp>(0, widths);
    Engine engine = mode.engine(model);
    Reference reference(seeded<Mlp>(0, widths), mode.accumulation);
    expect_parity(engine, *model, reference, 3);
  });
}

}  // namespace
}  // namespace tessera::testing
