#include "offload/host/block_io.h"

#include <liburing.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <numeric>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "offload/host/align.h"

namespace tessera::offload {
namespace {

constexpr int64_t kMaxBlockBytes = 1 << 30;
constexpr int kMaxQueueDepth = 4096;
constexpr int64_t kMaxIoThreads = 64;

bool is_transient(int64_t result) { return result == -EINTR || result == -EAGAIN; }

}  // namespace

// One call of move(). Its threads take blocks from it until none is left or one has failed.
class BlockIo::Job {
 public:
  Job(int fd, const IoRange& range, int64_t block_bytes, int64_t max_transfer_bytes)
      : fd_(fd),
        range_(range),
        block_bytes_(block_bytes),
        max_transfer_bytes_(max_transfer_bytes) {}

  int error() const { return error_; }

  void fail(int error) {
    int none = 0;
    error_.compare_exchange_strong(none, error);
  }

  std::optional<IoRange> next_block() {
    const int64_t start = next_start_.fetch_add(block_bytes_);
    if (start >= range_.bytes || error_ != 0) return std::nullopt;
    return range_.slice(start, std::min(block_bytes_, range_.bytes - start));
  }

  // Takes a request's result, a count or a negated errno. True if `block` must be issued again.
  bool advance(IoRange& block, int64_t result) {
    if (result > 0) {
      block = block.slice(result, block.bytes - result);
    } else if (!is_transient(result)) {
      fail(result == 0 ? EIO : static_cast<int>(-result));
    }
    return block.bytes > 0 && error_ == 0;
  }

  int64_t issue_blocking(const IoRange& block) const {
    const int64_t result = block.direction == IoDirection::kRead
                               ? pread(fd_, block.data, length(block), block.offset)
                               : pwrite(fd_, block.data, length(block), block.offset);
    return result < 0 ? -errno : result;
  }

  void prepare(io_uring_sqe* entry, const IoRange& block) const {
    if (block.direction == IoDirection::kRead) {
      io_uring_prep_read(entry, fd_, block.data, length(block), block.offset);
    } else {
      io_uring_prep_write(entry, fd_, block.data, length(block), block.offset);
    }
  }

 private:
  unsigned length(const IoRange& block) const {
    return static_cast<unsigned>(std::min(block.bytes, max_transfer_bytes_));
  }

  int fd_;
  IoRange range_;
  int64_t block_bytes_;
  int64_t max_transfer_bytes_;
  std::atomic<int64_t> next_start_ = 0;
  std::atomic<int> error_ = 0;
};

// An io_uring, used by one thread at a time.
class BlockIo::Ring {
 public:
  explicit Ring(const SwapOptions& options)
      : options_(options), slots_(options.queue_depth), free_slots_(options.queue_depth) {
    std::iota(free_slots_.begin(), free_slots_.end(), 0);
    open_ = io_uring_queue_init(options.queue_depth, &ring_, 0) == 0;
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    if (open_) io_uring_queue_exit(&ring_);
  }

  // Containers often forbid io_uring. Plain reads and writes came with this feature, in Linux 5.6.
  bool usable() const { return open_ && (ring_.features & IORING_FEAT_RW_CUR_POS) != 0; }

  void run(Job& job) {
    while (true) {
      if (options_.overlap_events || free_slots_.size() == slots_.size()) fill(job);
      submit(job);
      if (in_flight_ == 0) return;
      reap(job);
    }
  }

 private:
  void fill(Job& job) {
    while (!free_slots_.empty()) {
      const auto block = job.next_block();
      if (!block) return;
      const size_t slot = free_slots_.back();
      free_slots_.pop_back();
      slots_[slot] = *block;
      enqueue(job, slot);
    }
  }

  void enqueue(Job& job, size_t slot) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);  // Never null: there is one for each slot.
    job.prepare(entry, slots_[slot]);
    entry->user_data = slot;
    if (options_.single_submit) submit(job);
  }

  void submit(Job& job) {
    while (io_uring_sq_ready(&ring_) > 0 && job.error() == 0) {
      const int result = io_uring_submit(&ring_);
      if (result >= 0) {
        in_flight_ += result;
      } else if (!is_transient(result)) {
        job.fail(-result);
      }
    }
  }

  void reap(Job& job) {
    io_uring_cqe* completion = nullptr;
    // A failed wait is retried whatever its cause: the kernel is still using the caller's memory.
    while (io_uring_wait_cqe(&ring_, &completion) != 0) std::this_thread::yield();
    do {
      const size_t slot = completion->user_data;
      const int result = completion->res;
      io_uring_cqe_seen(&ring_, completion);
      --in_flight_;
      if (job.advance(slots_[slot], result)) {
        enqueue(job, slot);
      } else {
        free_slots_.push_back(slot);
      }
    } while (io_uring_peek_cqe(&ring_, &completion) == 0);
  }

  const SwapOptions& options_;
  std::vector<IoRange> slots_;
  std::vector<size_t> free_slots_;
  io_uring ring_{};
  bool open_ = false;
  int in_flight_ = 0;
};

BlockIo::BlockIo(SwapOptions options, const SwapMeans& means)
    : options_(std::move(options)), max_transfer_bytes_(means.max_transfer_bytes) {
  options_.block_bytes =
      align_up(std::min(options_.block_bytes, kMaxBlockBytes), SwapFile::kAlignment);
  options_.queue_depth = std::min(options_.queue_depth, kMaxQueueDepth);
  uses_io_uring_ = means.io_uring && take_ring() != nullptr;
}

BlockIo::~BlockIo() = default;

int BlockIo::move(int fd, const IoRange& range) {
  Job job(fd, range, options_.block_bytes, max_transfer_bytes_);
  const int64_t blocks = align_up(range.bytes, options_.block_bytes) / options_.block_bytes;
  const int64_t wanted = int64_t{options_.threads} * (uses_io_uring_ ? 1 : options_.queue_depth);
  const int64_t threads = std::min({wanted, blocks, kMaxIoThreads});
  std::vector<std::jthread> helpers;
  try {
    for (int64_t i = 1; i < threads; ++i) helpers.emplace_back([&] { work_on(job); });
  } catch (const std::system_error&) {
    // The process may start no more threads. Those that it has take all the blocks.
  }
  work_on(job);
  helpers.clear();
  return job.error();
}

void BlockIo::work_on(Job& job) {
  if (auto ring = uses_io_uring_ ? take_ring() : nullptr) {
    ring->run(job);
    if (job.error() != 0) return;  // The ring may hold entries that must never be submitted.
    const std::lock_guard lock(mutex_);
    idle_rings_.push_back(std::move(ring));
    return;
  }
  while (auto block = job.next_block()) {
    while (job.advance(*block, job.issue_blocking(*block))) continue;
  }
}

std::unique_ptr<BlockIo::Ring> BlockIo::take_ring() {
  const std::lock_guard lock(mutex_);
  if (idle_rings_.empty()) {
    auto ring = std::make_unique<Ring>(options_);
    return ring->usable() ? std::move(ring) : nullptr;
  }
  auto ring = std::move(idle_rings_.back());
  idle_rings_.pop_back();
  return ring;
}

}  // namespace tessera::offload
