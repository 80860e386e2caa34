#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <functional>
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

  /// The values are NCCL's.
  enum class Op { sum = 0, max = 2, min = 3 };
  struct Message {
    int peer;
    at::Tensor bytes;
  };

  // These go on the current stream. Tensors are contiguous and on the device. They hold bytes,
  // except in the reductions, which take fp32, fp64 and int64.
  void all_gather(const at::Tensor& input, const at::Tensor& output);
  void reduce_scatter(const at::Tensor& input, const at::Tensor& output, Op op);
  void all_reduce(const at::Tensor& tensor, Op op);
  void broadcast(const at::Tensor& tensor, int root);
  void all_to_all(const at::Tensor& input, const at::Tensor& output);
  /// As one batch, so that their order cannot deadlock.
  void send_receive(std::span<const Message> sends, std::span<const Message> receives);

  /// What NCCL's own threads have met with, such as a broken connection.
  std::optional<std::string> failure();

  /// Ends its kernels and threads. Unlike NCCL's orderly end, this waits for no other rank.
  void abort() noexcept;

 private:
  /// `call` returns NCCL's result.
  void issue(const std::function<int(void* handle, void* stream)>& call);

  int size_;
  c10::Device device_;
  std::atomic<void*> handle_ = nullptr;
  std::timed_mutex issuing_;
  std::mutex ending_;
};

}  // namespace tessera::zero
