#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace tessera::offload {

/// Host memory for blocks that come and go. Freed neighbours merge and serve the next block of any
/// size, and stay resident meanwhile, on huge pages where the system has them. Thread-safe.
class Arena {
 public:
  static constexpr int64_t kAlignment = 64;

  /// Reserves so many addresses, which costs no memory. If it cannot, it serves nothing.
  explicit Arena(int64_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// The lowest place that has room, or null.
  void* allocate(int64_t bytes);
  enum class Pages { keep, release };
  void free(void* block, Pages pages = Pages::keep);
  bool contains(const void* address) const;

  /// Gives the system the free pages above all that was allocated since the last call.
  void trim();
  /// Gives it all free pages.
  void release();
  int64_t live_bytes() const;

 private:
  void release_from(int64_t offset);
  void release_between(int64_t begin, int64_t end);

  std::byte* base_ = nullptr;
  int64_t capacity_ = 0;
  mutable std::mutex mutex_;
  std::map<int64_t, int64_t> free_;  ///< Sizes by offset.
  std::unordered_map<int64_t, int64_t> live_;
  std::unordered_set<int64_t> passing_;  ///< Large blocks that have made it grow.
  int64_t live_bytes_ = 0;
  int64_t writable_ = 0;
  int64_t recent_top_ = 0;
};

}  // namespace tessera::offload
