#include "offload/host/swap_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <system_error>

#include "offload/host/align.h"
#include "offload/host/block_io.h"
#include "offload/host/pages.h"
#include "tessera/error.h"

namespace tessera::offload {
namespace {

// The most that one call holds in a bounce buffer or in the page cache.
constexpr int64_t kStagingBytes = 16 << 20;

[[noreturn]] void fail_swap(const std::filesystem::path& folder, const std::string& action,
                            int error) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  throw FileError("cannot " + action + " the swap file in '" + folder.string() +
                  "': " + std::generic_category().message(error) +
                  (full
                       ? "; free space there, raise the limit, or point nvme_path at a larger disk."
                       : "; point nvme_path at a writable folder on a working disk."));
}

SwapOptions checked(const SwapOptions& options) {
  if (options.folder.empty()) throw UsageError("swapping needs a folder; set nvme_path.");
  if (options.block_bytes < 1 || options.queue_depth < 1 || options.threads < 1) {
    throw UsageError("aio block_size (" + std::to_string(options.block_bytes) + "), queue_depth (" +
                     std::to_string(options.queue_depth) + ") and intra_op_parallelism (" +
                     std::to_string(options.threads) + ") must each be at least 1.");
  }
  return options;
}

int open_nameless(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail_swap(folder, "create", error.value());
  int fd = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (fd >= 0) return fd;
  std::string name = folder / "tessera-swap-XXXXXX";
  fd = mkostemp(name.data(), O_CLOEXEC);
  if (fd < 0) fail_swap(folder, "create", errno);
  unlink(name.c_str());
  return fd;
}

// Some file systems take the flag and then refuse the transfers, so one is tried.
bool enable_direct(int fd) {
  alignas(SwapFile::kAlignment) static constexpr std::byte kZeros[SwapFile::kAlignment]{};
  if (fcntl(fd, F_SETFL, O_DIRECT) != 0) return false;
  if (pwrite(fd, kZeros, sizeof(kZeros), 0) >= 0 || errno != EINVAL) return true;
  fcntl(fd, F_SETFL, 0);
  return false;
}

bool rests_in_memory(int fd) {
  struct statfs system {};
  return fstatfs(fd, &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

}  // namespace

class SwapFile::Impl {
 public:
  Impl(const SwapOptions& options, const SwapMeans& means)
      : folder_(options.folder),
        io_(checked(options), means),
        fd_(open_nameless(folder_)),
        direct_(means.direct && enable_direct(fd_)) {
    keep_out_of_forks(partial_page_.data(), partial_page_.size());
    if (!direct_) posix_fadvise(fd_, 0, 0, POSIX_FADV_RANDOM);  // Read-ahead would stay cached.
  }
  ~Impl() { close(fd_); }

  int64_t reserve(int64_t bytes) {
    const std::lock_guard lock(reserve_mutex_);
    const int64_t offset = reserved_bytes_;
    if (bytes < 0 || bytes > kMaxBytes - offset) {
      throw UsageError("cannot reserve " + std::to_string(bytes) + " bytes of swap space.");
    }
    const int64_t aligned = align_up(bytes, kAlignment);
    if (const int error = allocate(offset, aligned)) {
      // A failed allocation keeps what it got, which is all that the disk had.
      [[maybe_unused]] const int ignored = ftruncate(fd_, offset);
      fail_swap(folder_, "add " + std::to_string(bytes) + " bytes to", error);
    }
    reserved_bytes_ += aligned;
    return offset;
  }

  void move(const IoRange& range) {
    if (range.offset < 0 || range.bytes > reserved_bytes_ - range.offset) {
      throw UsageError(std::to_string(range.bytes) + " bytes at offset " +
                       std::to_string(range.offset) + " lie outside the swap file's " +
                       std::to_string(reserved_bytes_) + "; reserve them first.");
    }
    const int64_t head = std::min(range.bytes, align_up(range.offset, kAlignment) - range.offset);
    const int64_t body = align_down(range.bytes - head, kAlignment);
    move_within_page(range.slice(0, head));
    move_pages(range.slice(head, body));
    move_within_page(range.slice(head + body, range.bytes - head - body));
  }

  std::string describe() const {
    return std::string(io_.uses_io_uring() ? "io_uring" : "threads") +
           (direct_ ? ", O_DIRECT" : ", buffered") +
           (rests_in_memory(fd_) ? ", on a file system that takes host memory" : "");
  }

 private:
  int allocate(int64_t offset, int64_t bytes) {
    if (bytes == 0 || TEMP_FAILURE_RETRY(fallocate(fd_, 0, offset, bytes)) == 0) return 0;
    if (errno != EOPNOTSUPP && errno != ENOSYS) return errno;
    const Pages zeros(std::min(bytes, kStagingBytes));
    int error = 0;
    for (int64_t done = 0; done < bytes && error == 0; done += kStagingBytes) {
      error = try_aligned({IoDirection::kWrite, offset + done, zeros.data(),
                           std::min(kStagingBytes, bytes - done)});
    }
    return error;
  }

  // The rest of the page may be another thread's range, hence the lock.
  void move_within_page(const IoRange& range) {
    if (range.bytes == 0) return;
    std::byte* page = partial_page_.data();
    const int64_t start = align_down(range.offset, kAlignment);
    std::byte* part = page + (range.offset - start);
    const std::lock_guard lock(partial_page_mutex_);
    move_aligned({IoDirection::kRead, start, page, kAlignment});
    if (range.direction == IoDirection::kRead) {
      std::memcpy(range.data, part, range.bytes);
    } else {
      std::memcpy(part, range.data, range.bytes);
      move_aligned({IoDirection::kWrite, start, page, kAlignment});
    }
  }

  // Whole pages of the file, and memory at any address.
  void move_pages(const IoRange& range) {
    if (direct_ && misalignment(range.data, kAlignment) == 0) return move_aligned(range);
    const Pages bounce(direct_ ? std::min(range.bytes, kStagingBytes) : 0);
    keep_out_of_forks(bounce.data(), bounce.size());
    for (int64_t done = 0; done < range.bytes; done += kStagingBytes) {
      const IoRange piece = range.slice(done, std::min(kStagingBytes, range.bytes - done));
      direct_ ? move_through(bounce.data(), piece) : move_aligned(piece);
    }
  }

  void move_through(std::byte* bounce, const IoRange& range) {
    if (range.direction == IoDirection::kWrite) std::memcpy(bounce, range.data, range.bytes);
    move_aligned({range.direction, range.offset, bounce, range.bytes});
    if (range.direction == IoDirection::kRead) std::memcpy(range.data, bounce, range.bytes);
  }

  void move_aligned(const IoRange& range) {
    if (const int error = try_aligned(range)) {
      fail_swap(folder_, range.direction == IoDirection::kRead ? "read" : "write", error);
    }
  }

  int try_aligned(const IoRange& range) {
    const int error = io_.move(fd_, range);
    return error != 0 || direct_ ? error : drop_from_cache(range);
  }

  // Only clean pages can be dropped, so written ones go to the disk first.
  int drop_from_cache(const IoRange& range) const {
    constexpr unsigned kWriteAndWait =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (range.direction == IoDirection::kWrite &&
        TEMP_FAILURE_RETRY(sync_file_range(fd_, range.offset, range.bytes, kWriteAndWait)) != 0 &&
        (errno != ENOSYS || fdatasync(fd_) != 0)) {
      return errno;
    }
    posix_fadvise(fd_, range.offset, range.bytes, POSIX_FADV_DONTNEED);
    return 0;
  }

  std::filesystem::path folder_;
  BlockIo io_;
  Pages partial_page_{kAlignment};
  int fd_;
  bool direct_;
  std::mutex reserve_mutex_;
  std::mutex partial_page_mutex_;
  std::atomic<int64_t> reserved_bytes_ = 0;
};

SwapFile::SwapFile(const SwapOptions& options, const SwapMeans& means)
    : impl_(std::make_unique<Impl>(options, means)) {}

SwapFile::~SwapFile() = default;

int64_t SwapFile::reserve(int64_t bytes) { return impl_->reserve(bytes); }

void SwapFile::read(int64_t offset, std::span<std::byte> into) {
  impl_->move({IoDirection::kRead, offset, into.data(), std::ssize(into)});
}

void SwapFile::write(int64_t offset, std::span<const std::byte> from) {
  impl_->move({IoDirection::kWrite, offset, const_cast<std::byte*>(from.data()), std::ssize(from)});
}

std::string SwapFile::describe() const { return impl_->describe(); }

}  // namespace tessera::offload
