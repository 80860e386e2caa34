#include "tests/support/simulated_device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>

#include "tests/support/simulated_memory.h"
#include "tests/support/simulated_operators.h"
#include "tests/support/simulated_streams.h"

namespace tessera::testing::simulated {
namespace {

c10::Stream stream_of(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

// An event is the mark of its latest recording.
Mark mark_of(void* event) {
  const auto held = lock();
  return *static_cast<Mark*>(event);
}

std::atomic<std::chrono::milliseconds> update_delay;

// A stream's thread selects it before each piece of work.
void delay_if_updating(c10::StreamId next) {
  if (update_delay.load().count() == 0 || current_stream() != kDefaultStream ||
      next == kDefaultStream)
    return;
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  if (name.data() != std::string_view("tessera-update")) return;
  const auto start = std::chrono::steady_clock::now();
  while (std::chrono::steady_clock::now() - start < update_delay.load()) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "there is one simulated device, so no ", device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    const auto held = lock();
    ++counters().device_synchronizations;
    force_all();
  }

  c10::Stream getStream(c10::Device /*device*/) const override {
    return stream_of(current_stream());
  }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override {
    return stream_of(kDefaultStream);
  }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream_of(next_side_stream());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*urgent*/) const override {
    return stream_of(next_side_stream());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    delay_if_updating(stream.id());
    return stream_of(std::exchange(current_stream(), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return poll(end_of(stream.id())); }
  void synchronizeStream(const c10::Stream& stream) const override { force(end_of(stream.id())); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_use(memory, stream.id());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const auto held = lock();
    if (*event == nullptr) *event = new Mark;
    *static_cast<Mark*>(*event) = end_of(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    enqueue(stream.id(), [mark = mark_of(event)] { force(mark); });
  }
  bool queryEvent(void* event) const override { return poll(mark_of(event)); }
  void synchronizeEvent(void* event) const override { force(mark_of(event)); }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Mark*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return kDevice.index(); }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return kDevice; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// Before main, since autograd counts the devices once, at the first backward of the process.
[[maybe_unused]] const bool kRegistered = [] {
  c10::impl::registerDeviceGuard(kDevice.type(), new GuardImpl);
  c10::SetAllocator(kDevice.type(), &allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
  return true;
}();

}  // namespace
}  // namespace tessera::testing::simulated

namespace tessera::testing {

c10::Device simulated_device() {
  // Naming the backend is what makes autograd follow its streams instead of a GPU's.
  static std::once_flag named;
  std::call_once(named, [] { c10::register_privateuse1_backend("simulated"); });
  return simulated::kDevice;
}

SlowUpdates::SlowUpdates(std::chrono::milliseconds delay) { simulated::update_delay = delay; }

SlowUpdates::~SlowUpdates() { simulated::update_delay = std::chrono::milliseconds(0); }

SimulatedCounters simulated_counters() {
  const auto held = simulated::lock();
  return simulated::counters();
}

}  // namespace tessera::testing
