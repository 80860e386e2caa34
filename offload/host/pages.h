#pragma once

#include <cstddef>
#include <cstdint>

namespace tessera::offload {

/// Zeroed, page-aligned host memory straight from the system, which gets it back on destruction.
/// A page is not resident until it is touched.
class Pages {
 public:
  static constexpr int64_t kPageBytes = 4096;

  /// Maps `bytes`, rounded up to kPageBytes. Throws Error if the system refuses.
  explicit Pages(int64_t bytes);
  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  /// Null when the size is 0.
  std::byte* data() const { return data_; }
  /// The rounded size.
  int64_t size() const { return size_; }

  /// Makes every page resident and keeps it so. False when RLIMIT_MEMLOCK forbids that.
  bool lock();

  /// Asks that the pages rest on a NUMA node. Does nothing where the system cannot.
  void prefer_node(int numa_node);

 private:
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

/// Leaves page-aligned memory out of forked children. open(2) asks this of the buffer of a direct
/// transfer, which a fork on another thread could otherwise corrupt.
void keep_out_of_forks(void* data, int64_t bytes);

}  // namespace tessera::offload
