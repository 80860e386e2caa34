#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstddef>
#include <mutex>
#include <optional>
#include <span>
#include <string>

namespace tessera::zero {

/// One of NCCL's communicators. The library is the one that LibTorch has loaded, or else the
/// system's, and is called by name, so that building takes neither its header nor a CUDA toolkit.
/// Thread-safe. A call that NCCL refuses throws `Error`.
class NcclCommunicator {
 public:
  /// Why this process cannot use NCCL. The rest is only for one that can.
  static const std::optional<std::string>& obstacle();
  /// One rank makes it, and gives it to the others.
  static std::string new_id();

  /// Collective, and without a time-out.
  NcclCommunicator(const std::string& id, int rank, int size, c10::Device device);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() { abort(); }

  struct Message {
    int peer;
    void* data;
    size_t bytes;
  };
  /// Puts them on the current stream as one batch, so that their order cannot deadlock.
  void exchange(std::span<const Message> sends, std::span<const Message> receives);

  /// What NCCL's own threads have met with, such as a broken connection.
  std::optional<std::string> failure();

  /// Ends its kernels and threads. Unlike NCCL's orderly end, this waits for no other rank.
  void abort() noexcept;

 private:
  c10::Device device_;
  std::atomic<void*> handle_ = nullptr;
  std::timed_mutex issuing_;
  std::mutex ending_;
};

}  // namespace tessera::zero
