#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <gtest/gtest.h>

#include <atomic>
#include <utility>

#include "offload/stream.h"

namespace tessera::offload {
namespace {

/// Two GPUs that do nothing, and are selected as c10's CUDAGuardImpl selects them.
struct TwoGpus final : c10::impl::DeviceGuardImplInterface {
  static constexpr c10::DeviceType kType = c10::DeviceType::XLA;
  static inline thread_local c10::DeviceIndex current = 0;
  static inline std::atomic<bool> has_context_on_0 = false;

  static void select(c10::DeviceIndex index) {
    current = index;
    if (index == 0) has_context_on_0 = true;
  }
  static void visit(c10::DeviceIndex index) { select(std::exchange(current, index)); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }  // Autograd leaves it be.
  c10::Device getDevice() const override { return {kType, current}; }
  void setDevice(c10::Device device) const override { select(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    visit(stream.device_index());
    *event = &has_context_on_0;  // Anything but null.
  }
  void block(void* /*event*/, const c10::Stream& stream) const override {
    visit(stream.device_index());
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override {}
  void destroyEvent(void* /*event*/, c10::DeviceIndex index) const noexcept override {
    visit(index);
  }
};

// See Note [The device of a thread].
TEST(FencesOfGpu1, CreateNoContextOnGpu0) {
  static const TwoGpus gpus;
  c10::impl::registerDeviceGuard(TwoGpus::kType, &gpus);
  const c10::Device gpu(TwoGpus::kType, 1);
  for (const c10::Device device : {gpu, c10::Device(c10::kCPU)}) {
    Stream stream(device, Stream::Issue::from_thread);
    for (int job = 0; job < 3; ++job) stream.run([] {}, {Event::now(gpu)});
    stream.finish(gpu);
  }
  EXPECT_FALSE(TwoGpus::has_context_on_0);
}

}  // namespace
}  // namespace tessera::offload
