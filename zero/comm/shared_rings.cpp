#include "zero/comm/shared_rings.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <filesystem>
#include <random>

#include "zero/comm/message.h"

namespace tessera::zero {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kBytesPerRankAndLane = 8 << 20;
/// Progress is announced this often, so that the reader copies while the writer does.
constexpr size_t kStrideBytes = 256 << 10;
/// A waiting rank yields this many times before it sleeps, and wakes this often to look for deaths.
constexpr int kYields = 20;
constexpr timespec kNap = {0, 100'000'000};

/// Each rank locks one byte of the file while it takes part. The system unlocks it at any death.
struct flock lock_of(int rank, short type) {
  struct flock lock {};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

/// Rung whenever one of a rank's rings has moved.
struct alignas(kLineBytes) SharedRings::Bell {
  void strike() {
    ++strokes;
    if (sleeping != 0) syscall(SYS_futex, &strokes, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  /// Returns at once if it was struck since `heard`. False if a whole nap went by.
  bool wait(uint32_t heard) {
    for (int i = 0; i < kYields && strokes == heard; ++i) sched_yield();
    sleeping = 1;
    if (strokes == heard) syscall(SYS_futex, &strokes, FUTEX_WAIT, heard, &kNap, nullptr, 0);
    sleeping = 0;
    return strokes != heard;
  }

  std::atomic<uint32_t> strokes;
  std::atomic<uint32_t> sleeping;
};

/// Its bytes follow it.
struct SharedRings::Ring {
  alignas(kLineBytes) std::atomic<uint64_t> written;
  alignas(kLineBytes) std::atomic<uint64_t> read;
};

SharedRings::SharedRings(int rank, int size)
    : rank_(rank),
      size_(size),
      ring_bytes_(std::max(kLineBytes, std::bit_floor(kBytesPerRankAndLane / size))),
      bells_bytes_(kLineBytes + sizeof(Bell) * kLanes * size),
      total_bytes_(bells_bytes_ + (sizeof(Ring) + ring_bytes_) * kLanes * size * size) {}

SharedRings::~SharedRings() {
  if (memory_ != nullptr) munmap(memory_, total_bytes_);
  if (file_ >= 0) close(file_);
}

std::unique_ptr<SharedRings> SharedRings::connect(int rank, int size, const Share& share) {
  auto rings = std::make_unique<SharedRings>(rank, size);
  const bool attached = rings->attach(share(rank == 0 ? rings->create() : "")[0]);
  if (std::ranges::count(share(attached ? "yes" : "no"), "yes") != size) return nullptr;
  return rings;
}

std::string SharedRings::create() {
  std::random_device entropy;
  const uint64_t token = uint64_t{entropy()} << 32 | entropy();
  file_ = memfd_create("tessera", MFD_CLOEXEC);
  if (file_ < 0 || fchmod(file_, S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file_, static_cast<off_t>(total_bytes_)) != 0 ||
      pwrite(file_, &token, sizeof(token), 0) != sizeof(token)) {
    return "";
  }
  return pack("/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_), token);
}

bool SharedRings::attach(const std::string& address) {
  if (address.empty()) return false;
  std::string path;
  uint64_t token = 0;
  unpack(address, path, token);
  // In another container, that path may be some other process's file, which must not be opened.
  std::error_code unreadable;
  if (!std::filesystem::read_symlink(path, unreadable).string().starts_with("/memfd:tessera")) {
    return false;
  }
  if (rank_ != 0) file_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  uint64_t found = 0;
  if (pread(file_, &found, sizeof(found), 0) != sizeof(found) || found != token) return false;
  struct flock lock = lock_of(rank_, F_WRLCK);
  if (fcntl(file_, F_SETLK, &lock) != 0) return false;
  void* memory = mmap(nullptr, total_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (memory != MAP_FAILED) memory_ = static_cast<std::byte*>(memory);
  return memory_ != nullptr;
}

SharedRings::Bell& SharedRings::bell(int lane, int rank) const {
  return reinterpret_cast<Bell*>(memory_ + kLineBytes)[lane * size_ + rank];
}

SharedRings::Ring& SharedRings::ring(int lane, int from, int to) const {
  const size_t index = (lane * size_ + from) * size_ + to;
  return *reinterpret_cast<Ring*>(memory_ + bells_bytes_ + index * (sizeof(Ring) + ring_bytes_));
}

bool SharedRings::pump(int lane, int peer, bool sending, std::span<std::byte>& buffer) {
  if (buffer.empty()) return false;
  Ring& stream = sending ? ring(lane, rank_, peer) : ring(lane, peer, rank_);
  std::atomic<uint64_t>& cursor = sending ? stream.written : stream.read;
  const uint64_t filled = stream.written - stream.read;
  const size_t offset = cursor % ring_bytes_;
  const size_t bytes = std::min(
      {buffer.size(), sending ? ring_bytes_ - filled : filled, ring_bytes_ - offset, kStrideBytes});
  if (bytes == 0) return false;
  std::byte* place = reinterpret_cast<std::byte*>(&stream + 1) + offset;
  std::memcpy(sending ? place : buffer.data(), sending ? buffer.data() : place, bytes);
  cursor += bytes;
  buffer = buffer.subspan(bytes);
  bell(lane, peer).strike();
  return true;
}

void SharedRings::exchange(int lane, Buffers sends, Buffers receives,
                           std::chrono::milliseconds timeout) {
  const auto awaits = [&](int peer) { return !sends[peer].empty() || !receives[peer].empty(); };
  auto last_moved = std::chrono::steady_clock::now();
  int gone = -1;
  while (true) {
    const uint32_t heard = bell(lane, rank_).strokes;
    bool moved = false;
    int awaited = -1;
    for (int peer = 0; peer < size_; ++peer) {
      moved |= pump(lane, peer, /*sending=*/true, sends[peer]);
      moved |= pump(lane, peer, /*sending=*/false, receives[peer]);
      if (awaits(peer)) awaited = peer;
    }
    if (awaited < 0) return;
    // Only after another look, since a rank may have left behind all that was wanted of it.
    if (!moved && gone >= 0 && awaits(gone)) throw Failure{gone};
    if (moved) last_moved = std::chrono::steady_clock::now();
    if (moved || bell(lane, rank_).wait(heard)) continue;
    for (int peer = 0; peer < size_; ++peer) {
      if (awaits(peer) && (left_ || !is_there(peer))) gone = peer;
    }
    if (std::chrono::steady_clock::now() - last_moved > timeout) throw Failure{awaited, true};
  }
}

bool SharedRings::is_there(int rank) const {
  struct flock lock = lock_of(rank, F_WRLCK);
  return fcntl(file_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void SharedRings::leave() {
  left_ = true;
  struct flock lock = lock_of(rank_, F_UNLCK);
  fcntl(file_, F_SETLK, &lock);
}

}  // namespace tessera::zero
