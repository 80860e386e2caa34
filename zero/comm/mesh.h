#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "offload/queue.h"
#include "zero/comm/shared_rings.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace tessera::zero {

/// How a rank finds the others.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  std::string host = {};
  int port = 0;
  /// The launcher serves the store at that address. Otherwise rank 0 does.
  bool served_by_launcher = false;
  std::string prefix = {};
  /// If set, rank 0 picks the port, and this copies its address to the other ranks.
  std::function<void(void* data, size_t bytes)> broadcast = {};
  std::chrono::milliseconds timeout = {};
  bool shared_memory = true;
};

/// One tensor per rank. This rank's own, and any that is undefined or empty, does not travel.
using PerRank = std::span<const at::Tensor>;

/// A connection from this rank to each other one, for host memory: through shared memory if all
/// are on one machine, and otherwise over Gloo. A rank that is lost, or silent for the time-out,
/// severs it and is named in a `PeerError`.
class Mesh {
 public:
  explicit Mesh(const Rendezvous& rendezvous);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  int64_t buffer_bytes() const { return rings_ ? rings_->bytes() : 0; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  const c10::intrusive_ptr<c10d::Store>& store() const { return store_; }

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
  void sever(const std::string& reason);

 private:
  void exchange_over_gloo(int tag, PerRank sends, PerRank receives);
  void require_connection();
  [[noreturn]] void fail(int peer, bool silent);

  int rank_;
  int size_;
  std::atomic<std::chrono::milliseconds> timeout_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::unique_ptr<SharedRings> rings_;
  std::mutex mutex_;
  std::string severed_;
};

}  // namespace tessera::zero
