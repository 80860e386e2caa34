#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tessera/world.h"
#include "zero/comm/channel.h"
#include "zero/comm/mesh.h"
#include "zero/comm/process_end.h"
#include "zero/comm/sequencer.h"

namespace tessera::zero {

/// What stands behind a `World`, and what all its engines share.
class Ranks {
 public:
  /// Collective. Without `local_rank`, ranks are numbered per machine.
  Ranks(const Rendezvous& rendezvous, std::optional<int> local_rank);

  int rank() const { return mesh_.rank(); }
  int size() const { return mesh_.size(); }
  int local_rank() const { return local_rank_; }
  int local_size() const { return mesh_.neighbours().count; }
  int sharers_of_cores() const { return mesh_.neighbours().sharers_of_cores; }
  Mesh& mesh() { return mesh_; }
  Sequencer& sequencer() { return sequencer_; }

  /// Collective the first time for each device.
  Channel& channel(at::Device device);

  /// Numbers the engines of this world alike on every rank, if called inside a collective call.
  int64_t next_engine_number() { return engines_++; }

  /// What this rank's loss weighs in the `Engine::backward` under way, and otherwise 1.
  double loss_weight = 1;
  /// This rank's micro-batch only keeps it in step, and is no part of the global batch.
  bool runs_filler = false;

  // The rest is for `Sequencer::lockstep`. It takes tensors of any device and layout.
  void broadcast(const at::Tensor& tensor, int root);
  at::Tensor all_gather(const at::Tensor& tensor);
  void all_reduce(const at::Tensor& tensor, ReduceOp op);
  /// An exchange of contiguous tensors on `device`, in the current stream's order.
  void exchange(at::Device device, PerRank sends, PerRank receives);

 private:
  void hand_over();
  void leave_gpus() noexcept;

  Mesh mesh_;
  std::vector<std::unique_ptr<Channel>> channels_;
  Sequencer sequencer_;
  int local_rank_;
  int64_t engines_ = 0;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace tessera::zero
