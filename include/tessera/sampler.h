#pragma once

#include <torch/data/samplers/base.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tessera/checkpoints.h"
#include "tessera/export.h"
#include "tessera/world.h"

namespace tessera {

struct SamplerOptions {
  int64_t seed = 0;
  bool shuffle = true;
  /// Leaves out an epoch's last samples if they do not fill a batch on every rank.
  bool drop_last = false;
};

/// Deals each epoch's samples out to the ranks, every one once, in an order that depends on the
/// seed and the epoch alone. So a run can go on from any position on any number of ranks.
///
/// All ranks get the same number of batches. They share the last samples evenly, and a rank that
/// is left without any gets a *filler*: a batch that `advance` counts as 0.
///
/// Copies share one position, so keep one beside the copy that a LibTorch data loader takes.
class TESSERA_API DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  struct Position {
    bool operator==(const Position&) const = default;

    int64_t epoch = 0;
    int64_t samples = 0;  ///< Of that epoch, on all ranks.
  };

  DistributedSampler(size_t size, const World& world, const SamplerOptions& options = {});

  /// Starts a pass from `position()` to the end of its epoch. After a whole pass without
  /// `advance`, it starts the next epoch.
  void reset(std::optional<size_t> new_size = std::nullopt) override;
  /// This rank's next batch, of at most `batch_size` samples. Nothing at the end of the pass.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;

  /// Moves the position past the oldest batch that `next` gave, and returns how many samples it has
  /// for this rank: the weight for `Engine::backward`. Batches that a loader has only read ahead
  /// are thus not lost when a run is saved. With `SyncBatchNorm`, cut the batch to that many
  /// samples, so that a filler stays out of the other ranks' statistics.
  int64_t advance();
  Position position() const;
  void seek(Position position);

  /// For `Engine::register_state`.
  Stateful state() const;
  /// Loading takes over the saved order. If the size has changed, the epoch starts afresh.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tessera
