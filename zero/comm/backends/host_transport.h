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
#include "zero/comm/backends/rank_watch.h"
#include "zero/comm/backends/shared_rings.h"
#include "zero/comm/group.h"
#include "zero/comm/neighbours.h"
#include "zero/comm/rendezvous.h"

namespace tessera::zero {

/// Connections from this rank to the others that it needs, for host memory: through shared memory
/// if all are on one machine, and otherwise over TCP. A rank that is lost, or silent for the
/// time-out, aborts it and is named in a `PeerError` on all. See Note [Who is to blame].
class HostTransport {
 public:
  explicit HostTransport(const Rendezvous& rendezvous);
  HostTransport(const HostTransport&) = delete;
  HostTransport& operator=(const HostTransport&) = delete;
  ~HostTransport();

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Neighbours& neighbours() const { return neighbours_; }
  const Partition& machines() const { return neighbours_.machines; }
  Partition everyone() const { return {std::vector<int>(size_), rank_}; }
  bool is_one_machine() const { return machines().part_count() == 1; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  int64_t buffer_bytes() const { return rings_ ? rings_->bytes() : 0; }
  /// Only where there are several ranks.
  const std::string& address() const { return tcp_->address(); }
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

  /// Every rank's message, in the order of the ranks. A rank sends and receives once for each
  /// doubling of the ranks.
  std::vector<std::string> share(const std::string& message, int tag = 0);
  /// How many this rank has sent in `share`.
  int64_t control_messages() const { return control_messages_; }
  /// Closes the connections of a tag that is not used again.
  void release(int tag);

  /// Closes the connections for good, so that no rank goes on waiting for this one. If it has
  /// `timed_out` in a library, it finds out for whom.
  void abort(const std::string& reason, bool timed_out = false);
  /// `release` runs once the transport is aborted, before that call returns, and must not throw.
  void on_abort(std::function<void()> release);
  /// Throws `PeerError`, with the reason, if the transport has been aborted.
  void require_connection();

 private:
  /// `number` is that of the control exchange which it is part of, or 0.
  void complete(int tag, Transfer& transfer, int64_t number);
  std::string swap_messages(int tag, const std::string& message, int to, int from, int64_t number);
  [[noreturn]] void fail(Blame blame);

  int rank_;
  int size_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::unique_ptr<TcpLinks> tcp_;
  std::unique_ptr<RankWatch> watch_;
  std::atomic<int64_t> control_messages_ = 0;
  Neighbours neighbours_;
  std::unique_ptr<SharedRings> rings_;
  std::mutex mutex_;
  std::string aborted_;
  std::vector<std::function<void()>> releases_;
};

/// A tag for a thread of its own, whose connections end with it.
class OwnTag {
 public:
  OwnTag(HostTransport& transport, int tag) : transport_(transport), tag_(tag) {}
  OwnTag(const OwnTag&) = delete;
  OwnTag& operator=(const OwnTag&) = delete;
  ~OwnTag() { transport_.release(tag_); }

  int get() const { return tag_; }

 private:
  HostTransport& transport_;
  int tag_;
};

}  // namespace tessera::zero
