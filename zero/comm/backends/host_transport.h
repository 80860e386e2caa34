#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "offload/stream.h"
#include "zero/comm/backends/link.h"
#include "zero/comm/backends/shared_rings.h"
#include "zero/comm/group.h"
#include "zero/comm/neighbours.h"
#include "zero/comm/rendezvous.h"

namespace tessera::zero {

class GlooLink;

/// A connection from this rank to each other one, for host memory: through shared memory if all
/// are on one machine, and otherwise over Gloo. A rank that is lost, or silent for the time-out,
/// aborts it and is named in a `PeerError`.
class HostTransport {
 public:
  explicit HostTransport(const Rendezvous& rendezvous);
  HostTransport(const HostTransport&) = delete;
  HostTransport& operator=(const HostTransport&) = delete;
  ~HostTransport();

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Neighbours& neighbours() const { return neighbours_; }
  bool is_one_machine() const { return neighbours_.count == size_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  int64_t buffer_bytes() const { return rings_ ? rings_->bytes() : 0; }
  /// Only where there are several ranks.
  const GlooLink& gloo() const { return *gloo_; }
  void set_timeout(std::chrono::milliseconds timeout);

  /// Blocks. Threads may exchange at the same time under different tags. Tag 0 is the caller's.
  void exchange(int tag, PerRank sends, PerRank receives);

  /// What is left of an exchange through shared memory. Its tensors must live until it has ended.
  struct Transfer {
    std::vector<std::span<std::byte>> sends;
    std::vector<std::span<std::byte>> receives;
  };
  /// Whether an exchange under `tag` can be made bit by bit, with the two functions below.
  bool shares_memory(int tag) const { return rings_ && tag < SharedRings::kLanes; }
  Transfer prepare(PerRank sends, PerRank receives) const;
  /// Returns whether it has ended.
  bool advance(int tag, Transfer& transfer, offload::Patience patience);

  /// Every rank's message, in the order of the ranks.
  std::vector<std::string> share(const std::string& message, int tag = 0);

  /// Closes the connections for good, so that no rank goes on waiting for this one.
  void abort(const std::string& reason);
  /// `release` runs once the transport is aborted, on the thread that does it, and must not throw.
  void on_abort(std::function<void()> release);
  /// Throws `PeerError`, with the reason, if the transport has been aborted.
  void require_connection();

 private:
  [[noreturn]] void fail(const LinkFailure& failure);

  int rank_;
  int size_;
  std::atomic<std::chrono::milliseconds> timeout_;
  c10::intrusive_ptr<c10d::Store> store_;  ///< Rank 0's serves the ranks that still connect.
  std::unique_ptr<GlooLink> gloo_;
  Neighbours neighbours_;
  std::unique_ptr<SharedRings> rings_;
  std::mutex mutex_;
  std::string aborted_;
  std::vector<std::function<void()>> releases_;
};

}  // namespace tessera::zero
