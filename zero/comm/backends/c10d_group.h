#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "zero/comm/backends/host_group.h"

namespace c10d {
class Backend;
}

namespace tessera::zero {

/// The collectives of a library, such as NCCL, with its rings, trees and sums in the switch. A
/// failure aborts `transport`, and is thrown as a `PeerError`.
class C10dGroup final : public Group {
 public:
  /// Collective. Connects each part of the ranks among itself.
  using Connect = std::function<c10::intrusive_ptr<c10d::Backend>(const Partition&)>;

  /// Sends and receives go under `tag`. Only the group of all ranks has `connect`.
  C10dGroup(c10::intrusive_ptr<c10d::Backend> backend, HostTransport& transport, int tag,
            Connect connect = {});
  ~C10dGroup() override;

  Group& part(const Partition& partition) override;
  void all_gather(const at::Tensor& tensor) override;
  void reduce_scatter(const at::Tensor& tensor) override;
  void all_reduce(const at::Tensor& tensor, ReduceOp op) override;
  void broadcast(const at::Tensor& tensor, int root) override;
  void all_to_all(const at::Tensor& input, const at::Tensor& output) override;
  void send_receive(PerRank sends, PerRank receives) override;
  void close() noexcept override;

 private:
  template <class Options>
  Options with_timeout() const;
  void guarded(const char* collective, const std::function<void()>& work);

  c10::intrusive_ptr<c10d::Backend> backend_;
  HostTransport& transport_;
  int tag_;
  Connect connect_;
  std::mutex mutex_;
  std::map<std::vector<int>, std::unique_ptr<C10dGroup>> parts_;
  Partition alone_;
  HostGroup group_of_one_{alone_, [](PerRank /*sends*/, PerRank /*receives*/) {}};
};

}  // namespace tessera::zero
