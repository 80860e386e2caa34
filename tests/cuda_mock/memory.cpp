// The CUDA runtime's allocations and copies.

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "tests/cuda_mock/mock.h"

using namespace mock;

namespace {

// Device pointers lead to closed pages, so that the host faults on them as it would on a GPU. Their
// bytes are kSpace further on.
constexpr size_t kSpace = size_t{1} << 40;
constexpr size_t kGranule = 2 << 20;

std::map<const char*, Range>& ranges() {
  static auto* const all = new std::map<const char*, Range>;
  return *all;
}

char* space() {
  static char* const start = [] {
    void* pages = mmap(nullptr, 2 * kSpace + kGranule, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) abort();
    char* aligned = static_cast<char*>(pages) + -reinterpret_cast<uintptr_t>(pages) % kGranule;
    mprotect(aligned + kSpace, kSpace, PROT_READ | PROT_WRITE);
    return aligned;
  }();
  return start;
}

bool in_space(const void* data) { return data >= space() && data < space() + kSpace; }
char* bytes_of(const void* data) {
  return const_cast<char*>(static_cast<const char*>(data)) + (in_space(data) ? kSpace : 0);
}

// Under a limit the device holds only zeros, since stale bytes could pass for a kernel's result.
bool acts_on(const void* to, size_t bytes) {
  static const int64_t limit = setting("MOCK_COPY_LIMIT", -1);
  return limit < 0 || (!in_space(to) && bytes <= static_cast<size_t>(limit));
}

bool overlaps(const void* data, size_t bytes) {
  const auto after = ranges().lower_bound(static_cast<const char*>(data) + bytes);
  if (after == ranges().begin()) return false;
  const auto& [start, range] = *std::prev(after);
  return start + range.bytes > data;
}

void remember(void* data, size_t bytes, Kind kind) {
  ranges()[static_cast<char*>(data)] = {bytes, kind, current_device};
  change_level(kind == Kind::device ? "device" : "pinned", bytes);
  count(kind == Kind::device ? "malloc" : "pin", nullptr, bytes);
}

/// Returns the range's size, or 0 if none of that kind starts there.
size_t forget(void* data, Kind kind) {
  const auto found = ranges().find(static_cast<char*>(data));
  if (found == ranges().end() || found->second.kind != kind) return 0;
  const size_t bytes = found->second.bytes;
  ranges().erase(found);
  change_level(kind == Kind::device ? "device" : "pinned", -static_cast<int64_t>(bytes));
  return bytes;
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                 cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  double blocks_until = 0;
  {
    const Call call;
    const Kind source = range_of(from, bytes).kind, target = range_of(to, bytes).kind;
    if ((source == Kind::pageable && (in_space(from) || overlaps(from, bytes))) ||
        (target == Kind::pageable && (in_space(to) || overlaps(to, bytes)))) {
      return refuse("cudaMemcpy", "the bytes are freed, or cross the end of an allocation");
    }
    const int direction = 2 * (source == Kind::device) + (target == Kind::device);
    if (kind != cudaMemcpyDefault && kind != direction) {
      return refuse("cudaMemcpy", "the pointers do not fit the direction");
    }
    const std::string host =
        source == Kind::pinned || target == Kind::pinned ? "pinned" : "pageable";
    const std::string names[] = {"h2h", "h2d." + host, "d2h." + host, "d2d"};
    count(names[direction], stream, bytes);
    if (direction == 1 || direction == 2) transfer(stream, direction == 2, bytes);
    if (direction == 2 && host == "pageable") blocks_until = end_of(stream);
  }
  sleep_until(blocks_until);
  if (acts_on(to, bytes)) memmove(bytes_of(to), bytes_of(from), bytes);
  return cudaSuccess;
}

}  // namespace

Range mock::range_of(const void* data, size_t bytes) {
  const char* start = static_cast<const char*>(data);
  const auto after = ranges().upper_bound(start);
  if (after != ranges().begin()) {
    const auto& [first, range] = *std::prev(after);
    if (start + bytes <= first + range.bytes) return range;
  }
  return {0, Kind::pageable, cudaInvalidDeviceId};
}

extern "C" {

cudaError_t cudaMalloc(void** data, size_t bytes) {
  const Call call;
  static size_t used = 0;  // Addresses are never reused, so that a stale pointer shows.
  if (bytes == 0) return answer(data, nullptr);
  if (state().counts["device.now"] + bytes > device_bytes() || used + bytes > kSpace) {
    return last_error = cudaErrorMemoryAllocation;
  }
  remember(*data = space() + used, bytes, Kind::device);
  used += (bytes / kGranule + 1) * kGranule;
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  const Call call;
  if (data == nullptr) return cudaSuccess;
  const size_t bytes = forget(data, Kind::device);
  if (bytes == 0) return refuse(__func__, "not from cudaMalloc");
  madvise(bytes_of(data), bytes, MADV_DONTNEED);
  count("sync.free");
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Call call;
  *free = device_bytes() - state().counts["device.now"];
  return answer(total, device_bytes());
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned) {
  const Call call;
  if (data == nullptr || bytes == 0) return refuse(__func__, "an empty range");
  if (overlaps(data, bytes)) {
    return refuse(__func__, "pinned already", cudaErrorHostMemoryAlreadyRegistered);
  }
  remember(data, bytes, Kind::pinned);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* data) {
  const Call call;
  if (forget(data, Kind::pinned) != 0) return cudaSuccess;
  return refuse(__func__, "not pinned", cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  if (bytes == 0) return answer(data, nullptr);
  *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*data == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  return cudaHostRegister(*data, bytes, 0);
}

cudaError_t cudaFreeHost(void* data) {
  const Call call;
  if (data == nullptr || munmap(data, forget(data, Kind::pinned)) == 0) return cudaSuccess;
  return refuse(__func__, "not from cudaHostAlloc");
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Lock lock;
  const Range range = range_of(data, 1);
  *attributes = {};
  attributes->type = static_cast<cudaMemoryType>(range.kind);
  attributes->device = range.device;
  if (range.kind != Kind::pageable) attributes->devicePointer = const_cast<void*>(data);
  if (range.kind != Kind::device) attributes->hostPointer = const_cast<void*>(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(to, from, bytes, kind, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t result = copy(to, from, bytes, kind, nullptr);
  synchronize("sync.memcpy", nullptr);
  return result;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const Call call;
  if (range_of(data, bytes).kind == Kind::pageable) return refuse(__func__, "not device memory");
  count("memset", stream, bytes);
  if (acts_on(data, bytes)) memset(bytes_of(data), value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* data, int value, size_t bytes) {
  return cudaMemsetAsync(data, value, bytes, nullptr);
}

}  // extern "C"
