#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "tessera/world.h"
#include "zero/comm/partition.h"

namespace tessera::zero {

/// One tensor per rank. This rank's own, and any that is undefined or empty, does not travel.
using PerRank = std::span<const at::Tensor>;

/// The collectives of some ranks, on the tensors of one device. Every rank must make the same calls
/// in the same order, which `CollectiveOrder` sees to. On a GPU they are put on the current stream,
/// and the host does not wait.
///
/// Tensors are contiguous. A tensor's *shards* are its elements, cut into `size()` equal parts.
class Group {
 public:
  Group(int rank, int size) : rank_(rank), size_(size) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  virtual ~Group() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The group of this rank's part of all the world's ranks. The first call for a partition may be
  /// collective, and is for the caller's thread inside `CollectiveOrder::run_collectives`.
  virtual Group& part(const Partition& partition) = 0;

  /// Fills each other rank's shard of `tensor` with that rank's values.
  virtual void all_gather(const at::Tensor& tensor) = 0;
  /// Leaves the sum over the ranks in this rank's shard of an fp32 `tensor`, and the rest
  /// undefined.
  virtual void reduce_scatter(const at::Tensor& tensor) = 0;
  /// In place, to the same bits on every rank. 16-bit values are summed in fp32 or wider.
  virtual void all_reduce(const at::Tensor& tensor, ReduceOp op) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  /// Shard `r` of `output` receives what rank `r` has in this rank's shard of `input`.
  virtual void all_to_all(const at::Tensor& input, const at::Tensor& output) = 0;
  /// Point to point, as one batch. It involves only the ranks that it names.
  virtual void send_receive(PerRank sends, PerRank receives) = 0;

  /// For a process that exits, once the device has run all work. Waits for no other rank.
  virtual void close() noexcept {}

 private:
  int rank_;
  int size_;
};

}  // namespace tessera::zero
