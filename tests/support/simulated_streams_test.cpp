#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

#include <csignal>
#include <thread>
#include <vector>

#include "tests/support/ranks.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

class SimulatedStreams : public ::testing::Test {
 protected:
  SimulatedStreams() { set_stream_order(StreamOrder::late); }

  void wait(c10::Stream waiter, c10::Stream awaited) const {
    c10::Event event(device_.type());
    event.record(awaited);
    event.block(waiter);
  }

  at::Tensor settled(float value) const {
    at::Tensor tensor = torch::full({4}, value, device_);
    api_.synchronizeStream(main_);
    return tensor;
  }

  static float first(const at::Tensor& tensor) { return tensor[0].item<float>(); }

  const c10::Device device_ = simulated_device();
  const c10::impl::VirtualGuardImpl api_{device_.type()};
  const c10::Stream main_ = api_.getStream(device_);
  const c10::Stream side_ = api_.getNewStream(device_);
};

TEST_F(SimulatedStreams, AReadIsStaleUnlessItWaitsForTheWriter) {
  const at::Tensor buffer = settled(1);
  {
    const c10::StreamGuard guard(side_);
    buffer.fill_(2);
  }
  EXPECT_EQ(first(buffer.relu() * 10), 10);
  wait(main_, side_);
  EXPECT_EQ(first(buffer.relu() * 10), 20);
}

TEST_F(SimulatedStreams, AWaitForcesNothingAfterItsEvent) {
  const at::Tensor buffer = settled(1);
  {
    const c10::StreamGuard guard(side_);
    buffer.fill_(2);
    wait(main_, side_);
    buffer.fill_(3);
  }
  EXPECT_EQ(first(buffer), 2);
}

TEST_F(SimulatedStreams, AnEarlyWriteOvertakesAReaderThatItDoesNotWaitFor) {
  set_stream_order(StreamOrder::early);
  for (const bool waits : {false, true}) {
    const at::Tensor buffer = settled(1);
    const at::Tensor product = torch::mm(buffer.view({1, 4}), buffer.view({4, 1})) + 1;
    if (waits) wait(side_, main_);
    {
      const c10::StreamGuard guard(side_);
      buffer.fill_(2);
    }
    EXPECT_EQ(first(product), waits ? 5 : 17);
  }
}

TEST_F(SimulatedStreams, MemoryFreedUnderAnotherStreamIsPoisonedUnlessRecorded) {
  for (const bool records : {false, true}) {
    const at::Tensor target = settled(0);
    at::Tensor source = settled(1);
    const void* address = source.data_ptr();
    {
      const c10::StreamGuard guard(side_);
      target.copy_(source);
    }
    if (records) api_.recordDataPtrOnStream(source.storage().data_ptr(), side_);
    source.reset();
    EXPECT_EQ(torch::empty({4}, device_).data_ptr() == address, !records);
    wait(main_, side_);
    EXPECT_THAT(first(target), ::testing::NanSensitiveFloatEq(records ? 1 : NAN));
  }
}

TEST_F(SimulatedStreams, NewMemoryHoldsNaNs) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf, torch::kDouble}) {
    const auto options = torch::dtype(dtype).device(device_);
    torch::zeros({5}, options);
    EXPECT_TRUE(torch::empty({5}, options).isnan().all().item<bool>());
  }
}

TEST_F(SimulatedStreams, OnlyNonBlockingCopiesTouchTheHostLate) {
  const at::Tensor host = torch::ones({4});
  const at::Tensor blocking = host.to(device_);
  const at::Tensor late = host.to(device_, torch::kFloat, /*non_blocking=*/true);
  host.fill_(2);
  EXPECT_EQ(first(blocking), 1);
  EXPECT_EQ(first(late), 2);

  host.copy_(blocking, /*non_blocking=*/true);
  EXPECT_EQ(first(host), 2);
  c10::Event copied(device_.type());
  copied.record(main_);
  EXPECT_FALSE(copied.query());
  while (!copied.query()) continue;
  EXPECT_EQ(first(host), 1);
}

TEST_F(SimulatedStreams, CountsMemoryTransfersAndSynchronizations) {
  const SimulatedCounters before = simulated_counters();
  at::Tensor tensor = torch::ones({100}).to(device_);
  tensor.narrow(0, 0, 10).cpu();
  api_.synchronizeDevice(0);
  const SimulatedCounters after = simulated_counters();
  EXPECT_EQ(after.live_bytes - before.live_bytes, 400);
  EXPECT_EQ(after.bytes_to_device - before.bytes_to_device, 400);
  EXPECT_EQ(after.bytes_to_host - before.bytes_to_host, 40);
  EXPECT_EQ(after.device_synchronizations - before.device_synchronizations, 1);
  tensor.reset();
  EXPECT_EQ(simulated_counters().live_bytes, before.live_bytes);
}

TEST_F(SimulatedStreams, ThreadsKeepTheirOwnStreams) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([this] {
      EXPECT_EQ(api_.getStream(device_), main_);
      const c10::Stream own = api_.getStreamFromGlobalPool(device_);
      const c10::StreamGuard guard(own);
      at::Tensor total = torch::zeros({4}, device_);
      for (int step = 0; step < 500; ++step) total = (total + 1).relu();
      EXPECT_EQ(api_.getStream(device_), own);
      EXPECT_EQ(first(total), 500);
    });
  }
}

TEST_F(SimulatedStreams, BackwardRunsOnTheStreamOfItsForwardAndTheCallerWaitsForIt) {
  const at::Tensor weight = settled(3).requires_grad_();
  at::Tensor loss;
  {
    const c10::StreamGuard guard(side_);
    const at::Tensor square = weight * weight;
    square.register_hook([&](const at::Tensor&) { EXPECT_EQ(api_.getStream(device_), side_); });
    loss = square.sum();
  }
  loss.backward();
  EXPECT_EQ(first(weight.grad()), 6);
}

TEST_F(SimulatedStreams, TensorsMayBorrowPartOfABlockButNotLeaveIt) {
  const at::Tensor block = settled(0);
  const auto borrow = [&](void* data, int64_t numel) {
    return at::for_blob(data, {numel})
        .options(block.options())
        .target_device(device_)
        .make_tensor();
  };
  const at::Tensor middle = borrow(block.data_ptr<float>() + 1, 2);
  api_.recordDataPtrOnStream(middle.storage().data_ptr(), side_);
  middle.add_(5);
  EXPECT_TRUE(block.cpu().equal(torch::tensor({0.F, 5.F, 5.F, 0.F})));
  EXPECT_THROW(borrow(block.data_ptr<float>() + 1, 4).zero_(), c10::Error);
  float host = 0;
  EXPECT_THROW(borrow(&host, 1).zero_(), c10::Error);
}

TEST_F(SimulatedStreams, MixingDevicesIsRefusedExceptForScalars) {
  const at::Tensor there = settled(1);
  const at::Tensor here = torch::ones({4});
  EXPECT_THROW(there + here, c10::Error);
  EXPECT_THROW(here.add_(there), c10::Error);
  EXPECT_THROW(here.dot(there), c10::Error);
  EXPECT_THROW(here[0].add_(there[0]), c10::Error);
  const at::Tensor sum = there + here[0];
  here.zero_();
  EXPECT_EQ(first(sum), 2);
}

const Scenario kFollowDevicePointer("follow_device_pointer", [](const std::string& /*argument*/) {
  *static_cast<volatile float*>(torch::ones({1}, simulated_device()).data_ptr()) = 2;
});

TEST_F(SimulatedStreams, TheHostCannotFollowADevicePointer) {
  const RankOutcome outcome = kFollowDevicePointer.run({.ranks = 1}).at(0);
  // A sanitizer turns the signal into a report.
  EXPECT_TRUE(outcome.signal == SIGSEGV || outcome.output.find("SEGV") != std::string::npos)
      << "signal " << outcome.signal << ": " << outcome.output;
}

}  // namespace
}  // namespace tessera::testing
