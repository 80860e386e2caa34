#include "offload/host/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "offload/host/align.h"
#include "tessera/error.h"

namespace tessera::offload {
namespace {

std::byte* map_anonymous(int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? nullptr : static_cast<std::byte*>(data);
}

// Maps a little more and trims it, so that the memory starts on a huge page.
std::byte* map_huge(int64_t bytes) {
  const int64_t kept = align_up(bytes, getpagesize());
  std::byte* mapped = map_anonymous(kept + kHugePageBytes);
  if (mapped == nullptr) return nullptr;
  const int64_t skipped = (kHugePageBytes - misalignment(mapped, kHugePageBytes)) % kHugePageBytes;
  std::byte* data = mapped + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(data + kept, kHugePageBytes - skipped);
  // Whole huge pages only: one over the tail would make more resident than was asked for.
  madvise(data, align_down(bytes, kHugePageBytes), MADV_HUGEPAGE);
  return data;
}

[[noreturn]] void refuse_mapping(int64_t bytes, int error) {
  throw Error("cannot allocate " + std::to_string(bytes) +
              " bytes of host memory: " + std::generic_category().message(error) +
              "; shard over more ranks, offload to NVMe, or raise the memory limit.");
}

}  // namespace

Pages::Pages(int64_t bytes) {
  if (bytes < 0 || bytes > kMaxBytes) refuse_mapping(bytes, EINVAL);
  if (bytes == 0) return;
  size_ = align_up(bytes, kPageBytes);
  data_ = size_ < kHugePageBytes ? map_anonymous(size_) : map_huge(size_);
  if (data_ == nullptr) refuse_mapping(bytes, errno);
}

Pages::Pages(Pages&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}

Pages& Pages::operator=(Pages&& other) noexcept {
  Pages taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(size_, taken.size_);
  return *this;
}

Pages::~Pages() {
  if (data_ != nullptr) munmap(data_, size_);
}

bool Pages::lock() { return size_ == 0 || mlock(data_, size_) == 0; }

void Pages::prefer_node(int numa_node) {
  constexpr int kMaxNodes = 1024;
  constexpr int kWordBits = 64;
  if (size_ == 0 || numa_node < 0 || numa_node >= kMaxNodes) return;
  std::array<uint64_t, kMaxNodes / kWordBits> nodes{};
  nodes[numa_node / kWordBits] = uint64_t{1} << (numa_node % kWordBits);
  // The kernel reads one bit fewer than it is told.
  syscall(SYS_mbind, data_, size_, long{MPOL_PREFERRED}, nodes.data(), long{kMaxNodes + 1},
          long{MPOL_MF_MOVE});
}

void keep_out_of_forks(void* data, int64_t bytes) {
  if (bytes > 0) madvise(data, bytes, MADV_DONTFORK);
}

}  // namespace tessera::offload
