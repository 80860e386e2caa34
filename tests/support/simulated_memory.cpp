#include "tests/support/simulated_memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "tests/support/simulated_streams.h"

namespace tessera::testing::simulated {
namespace {

// A device address is a host address moved into the half that belongs to the kernel.
constexpr uintptr_t kDeviceBits = ~uintptr_t{0} << 47;
// All ones is a NaN in every floating-point type, and -1 as an index.
constexpr int kPoison = 0xff;
constexpr int64_t kAmpleBytes = int64_t{1} << 40;

struct Block {
  std::byte* host = nullptr;
  size_t bytes = 0;
  c10::StreamId stream = kDefaultStream;
  std::set<c10::StreamId> other_users = {};
  std::vector<Mark> last_uses = {};

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(host) | kDeviceBits; }
};

void poison(const Block& block) {
  enqueue(block.stream,
          [host = block.host, bytes = block.bytes] { std::memset(host, kPoison, bytes); });
}

class BlockCache final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, kDevice};
    const auto held = lock();
    TORCH_CHECK_WITH(OutOfMemoryError,
                     counters().live_bytes + static_cast<int64_t>(bytes) <= capacity,
                     "simulated device: no room for ", bytes, " bytes");
    recycle();
    Block& block = take(current_stream(), bytes);
    poison(block);
    counters().live_bytes += static_cast<int64_t>(bytes);
    reserved_ = std::max(reserved_, counters().live_bytes);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the point is an address that leads nowhere.
    return {reinterpret_cast<void*>(block.address()), &block, &release, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (bytes == 0) return;
    enqueue(current_stream(), [target = locate(to, bytes), source = locate(from, bytes), bytes] {
      std::memcpy(target, source, bytes);
    });
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const auto held = lock();
    reserved_ = counters().live_bytes;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*device*/) override {
    const auto held = lock();
    return {std::max<int64_t>(capacity - reserved_, 0), capacity};
  }
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_use(memory, stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}

  std::byte* locate(const void* pointer, size_t bytes) const {
    const auto held = lock();
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const auto after = blocks_.upper_bound(address);
    TORCH_CHECK(after != blocks_.begin(), "simulated device: ", pointer, " is not device memory");
    const Block& block = std::prev(after)->second;
    const size_t offset = address - block.address();
    TORCH_CHECK(offset + bytes <= block.bytes, "simulated device: ", bytes, " bytes at offset ",
                offset, " leave an allocation of ", block.bytes, " bytes");
    return block.host + offset;
  }

  static BlockCache& instance() {
    static auto* const cache = new BlockCache;
    return *cache;
  }

  static void release(void* context) {
    const auto held = lock();
    auto& block = *static_cast<Block*>(context);
    counters().live_bytes -= static_cast<int64_t>(block.bytes);
    for (const c10::StreamId user : std::exchange(block.other_users, {})) {
      block.last_uses.push_back(end_of(user));
    }
    if (!instance().offer(block)) instance().in_use_elsewhere_.push_back(&block);
  }

  int64_t capacity = kAmpleBytes;

 private:
  Block& take(c10::StreamId stream, size_t bytes) {
    std::vector<Block*>& cached = free_[{stream, bytes}];
    if (!cached.empty()) {
      Block* block = cached.back();
      cached.pop_back();
      return *block;
    }
    auto* host = static_cast<std::byte*>(c10::alloc_cpu(bytes));
    std::memset(host, kPoison, bytes);
    const Block block{.host = host, .bytes = bytes, .stream = stream};
    return blocks_.emplace(block.address(), block).first->second;
  }

  // Makes a freed block available, unless a recorded stream may still use it.
  bool offer(Block& block) {
    if (!std::all_of(block.last_uses.begin(), block.last_uses.end(), reached)) return false;
    block.last_uses.clear();
    poison(block);
    free_[{block.stream, block.bytes}].push_back(&block);
    return true;
  }

  void recycle() {
    std::erase_if(in_use_elsewhere_, [this](Block* block) { return offer(*block); });
  }

  std::map<uintptr_t, Block> blocks_;
  std::map<std::pair<c10::StreamId, size_t>, std::vector<Block*>> free_;
  std::vector<Block*> in_use_elsewhere_;
  int64_t reserved_ = 0;  ///< The most that has been live since the cache was emptied.
};

}  // namespace

c10::Allocator& allocator() { return BlockCache::instance(); }

void record_use(const c10::DataPtr& memory, c10::StreamId stream) {
  const auto held = lock();
  auto* block = memory.cast_context<Block>(&BlockCache::release);
  if (block != nullptr && block->stream != stream) block->other_users.insert(stream);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "simulated device: this storage is not resizable");
  c10::DataPtr memory = allocator().allocate(bytes);
  allocator().copy_data(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

void* host_address(const void* device_address, size_t bytes) {
  return BlockCache::instance().locate(device_address, bytes);
}

SimulatedCounters& counters() {
  static SimulatedCounters instance;
  return instance;
}

}  // namespace tessera::testing::simulated

namespace tessera::testing {

SimulatedRoom::SimulatedRoom(int64_t bytes) {
  const auto held = simulated::lock();
  simulated::BlockCache::instance().capacity = simulated::counters().live_bytes + bytes;
}

SimulatedRoom::~SimulatedRoom() {
  const auto held = simulated::lock();
  simulated::BlockCache::instance().capacity = simulated::kAmpleBytes;
}

}  // namespace tessera::testing
