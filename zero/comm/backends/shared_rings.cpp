#include "zero/comm/backends/shared_rings.h"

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
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "kernels/copy.h"
#include "zero/comm/message.h"

namespace tessera::zero {
namespace {

constexpr size_t kLineBytes = 64;
/// What a rank may have sent to all others together, and they not yet taken. The first lane mostly
/// carries control messages.
constexpr std::array<size_t, SharedRings::kLanes> kBytesUnderWay = {1 << 20, 8 << 20};
/// Progress is announced this often, so that the reader copies while the writer does.
constexpr size_t kStrideBytes = 256 << 10;
/// A rank that spins does so for this long. One that sleeps wakes after each nap to look for
/// deaths.
constexpr std::chrono::milliseconds kVigil(5);
constexpr timespec kNapTime = {0, std::chrono::nanoseconds(kNap).count()};

/// Each rank locks one byte of the file while it takes part. The system unlocks it at any death.
/// Such a lock belongs to the process: a forked child cannot keep it, and a thread cannot see it.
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
  bool wait(uint32_t heard, std::chrono::milliseconds vigil) {
    const auto end = std::chrono::steady_clock::now() + vigil;
    while (strokes == heard && std::chrono::steady_clock::now() < end) sched_yield();
    if (strokes != heard) return true;
    sleeping = 1;
    if (strokes == heard) syscall(SYS_futex, &strokes, FUTEX_WAIT, heard, &kNapTime, nullptr, 0);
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

SharedRings::SharedRings(int rank, int size, Waiting waiting)
    : rank_(rank),
      size_(size),
      vigil_(waiting == Waiting::spins_first ? kVigil : std::chrono::milliseconds(0)),
      bells_bytes_(kLineBytes + sizeof(Bell) * kLanes * size),
      total_bytes_(bells_bytes_) {
  for (int lane = 0; lane < kLanes; ++lane) {
    ring_bytes_[lane] = std::max(kLineBytes, std::bit_floor(kBytesUnderWay[lane] / (size - 1)));
    total_bytes_ += lane_bytes(lane);
  }
}

SharedRings::~SharedRings() {
  if (memory_ != nullptr) munmap(memory_, total_bytes_);
  if (file_ >= 0) close(file_);
}

std::unique_ptr<SharedRings> SharedRings::connect(int rank, int size, Waiting waiting,
                                                  const Share& share) {
  auto rings = std::make_unique<SharedRings>(rank, size, waiting);
  const bool attached = rings->attach(share(rank == 0 ? rings->create() : "")[0]);
  const std::vector<std::string> ids = share(attached ? std::to_string(getpid()) : "");
  const std::set<std::string> processes(ids.begin(), ids.end());
  if (processes.contains("") || std::ssize(processes) != size) return nullptr;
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

size_t SharedRings::lane_bytes(int lane) const {
  return (sizeof(Ring) + ring_bytes_[lane]) * size_ * size_;
}

int64_t SharedRings::bytes() const {
  return static_cast<int64_t>(std::reduce(ring_bytes_.begin(), ring_bytes_.end())) * 2 *
         (size_ - 1);
}

SharedRings::Ring& SharedRings::ring(int lane, int from, int to) const {
  size_t offset = bells_bytes_ + (from * size_ + to) * (sizeof(Ring) + ring_bytes_[lane]);
  for (int earlier = 0; earlier < lane; ++earlier) offset += lane_bytes(earlier);
  return *reinterpret_cast<Ring*>(memory_ + offset);
}

bool SharedRings::pump(int lane, int peer, bool sending, std::span<std::byte>& buffer) {
  if (buffer.empty()) return false;
  Ring& stream = sending ? ring(lane, rank_, peer) : ring(lane, peer, rank_);
  std::atomic<uint64_t>& cursor = sending ? stream.written : stream.read;
  const uint64_t filled = stream.written - stream.read;
  const size_t room = ring_bytes_[lane];
  const size_t offset = cursor % room;
  const size_t bytes =
      std::min({buffer.size(), sending ? room - filled : filled, room - offset, kStrideBytes});
  if (bytes == 0) return false;
  std::byte* place = reinterpret_cast<std::byte*>(&stream + 1) + offset;
  if (sending) {
    kernels::copy_past_cache(place, buffer.data(), bytes);
  } else {
    std::memcpy(buffer.data(), place, bytes);
  }
  cursor += bytes;
  buffer = buffer.subspan(bytes);
  bell(lane, peer).strike();
  return true;
}

bool SharedRings::pump_all(int lane, Buffers sends, Buffers receives) {
  bool moved = false;
  for (int peer = 0; peer < size_; ++peer) {
    moved |= pump(lane, peer, /*sending=*/true, sends[peer]);
    moved |= pump(lane, peer, /*sending=*/false, receives[peer]);
  }
  return moved;
}

bool SharedRings::advance(int lane, Buffers sends, Buffers receives) {
  while (pump_all(lane, sends, receives)) {
  }
  const auto empty = [](std::span<std::byte> buffer) { return buffer.empty(); };
  return std::ranges::all_of(sends, empty) && std::ranges::all_of(receives, empty);
}

void SharedRings::exchange(int lane, Buffers sends, Buffers receives,
                           std::chrono::milliseconds timeout, const OnNap& on_nap) {
  const auto awaits = [&](int peer) { return !sends[peer].empty() || !receives[peer].empty(); };
  auto last_moved = std::chrono::steady_clock::now();
  int gone = -1;
  while (true) {
    const uint32_t heard = bell(lane, rank_).strokes;
    const bool moved = pump_all(lane, sends, receives);
    const int awaited = awaited_rank(sends, receives);
    if (awaited < 0) return;
    // Only after another look, since a rank may have left behind all that was wanted of it.
    if (!moved && gone >= 0 && awaits(gone)) throw LinkFailure{gone};
    if (moved) last_moved = std::chrono::steady_clock::now();
    if (moved || bell(lane, rank_).wait(heard, vigil_)) continue;
    on_nap(awaited);
    for (int peer = 0; peer < size_; ++peer) {
      if (awaits(peer) && (left_ || !is_there(peer))) gone = peer;
    }
    if (std::chrono::steady_clock::now() - last_moved > timeout) throw LinkFailure{awaited, true};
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
