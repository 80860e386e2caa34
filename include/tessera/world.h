#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tessera/export.h"

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace tessera {

namespace zero {
class Ranks;
}

struct WorldOptions {
  /// How long a rank waits for the others, at start-up and in every collective call.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// Ranks that are all on one machine exchange host memory directly. False makes them use TCP.
  bool shared_memory = true;
};

enum class ReduceOp { sum, mean, min, max };

/// The ranks of a run. Copies share one set of connections, which closes with the last of them.
///
/// Every rank must make the same collective calls in the same order, from one thread at a time:
/// engines that run on different threads need a World each.
///
/// They take tensors on any device, and are safe inside `Engine::forward` and `backward`. Where
/// every rank's tensor is on the GPU of one engine of this world, they run over NCCL in the order
/// of the current stream. Other tensors pass through host memory. If a rank makes another call,
/// dies or stalls, the others throw `PeerError`.
class TESSERA_API World {
 public:
  /// The ranks that `tessera launch`, torchrun, Slurm or Open MPI started, or else this process
  /// alone. The first call connects them; later calls return the same world, and
  /// can change only its time-out.
  static World from_environment(const WorldOptions& options = {});

  /// This process alone, whatever the environment says.
  static World single_process();

  /// The ranks of a c10d group. The group is used only to connect them.
  static World from_group(c10d::ProcessGroup& group, const WorldOptions& options = {});
  static World from_group(c10d::Backend& group, const WorldOptions& options = {});

  /// Any set of processes that can broadcast, such as an MPI communicator. `broadcast` must copy
  /// rank 0's bytes over those of the others. It is used only to connect them.
  static World from_broadcast(int rank, int size,
                              const std::function<void(void* data, size_t bytes)>& broadcast,
                              const WorldOptions& options = {});

  int rank() const;
  int size() const;
  /// This rank's place among the ranks on its machine, and their number.
  int local_rank() const;
  int local_size() const;

  /// Reduces `tensor` in place, to the same bits on every rank.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::sum) const;
  double all_reduce(double value, ReduceOp op = ReduceOp::sum) const;
  /// Every rank's `tensor`, stacked along a new first dimension.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  /// Overwrites `tensor` with that of `root`.
  void broadcast(const at::Tensor& tensor, int root = 0) const;
  void barrier() const;

 private:
  friend struct WorldAccess;
  explicit World(std::shared_ptr<zero::Ranks> ranks);

  std::shared_ptr<zero::Ranks> ranks_;
};

}  // namespace tessera
