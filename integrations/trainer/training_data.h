#pragma once

#include <cstdint>
#include <future>
#include <optional>

#include "integrations/trainer/saved_run.h"
#include "tessera/log.h"
#include "tessera/sampler.h"
#include "tessera/task.h"
#include "tessera/trainer_arguments.h"

namespace tessera::trainer {

/// Deals out a task's micro-batches, and keeps the position after the last whole step, from which a
/// failed or a resumed run goes on. No call is collective.
class TrainingData {
 public:
  struct MicroBatch {
    Task::Batch batch;
    int64_t samples = 0;  ///< On this rank. 0 for a filler.
    bool ends_epoch = false;
  };

  /// `task` must outlive it.
  TrainingData(const Task& task, const World& world, const TrainerArguments& arguments);

  /// That of the next step, or of the one under way.
  int64_t epoch() const { return position_.epoch; }

  /// Goes back to the end of the last whole step. `batch_size` is as for `end_step`.
  void rewind(int64_t batch_size);
  void begin_step() { sampler_.reset(); }
  /// A step must take none after the one that ends the epoch. `device` is the current one of a
  /// thread that fetches ahead.
  MicroBatch next(int64_t micro_batch_size, at::Device device);
  /// Until `next`, the dataset is then this thread's alone.
  void pause_fetching() const;
  /// Under `drop_last`, moves on to the next epoch unless this one still has `batch_size` samples.
  void end_step(int64_t batch_size);

  /// Adds the position and the order to a checkpoint's client state.
  void save(Config& state) const;
  /// Takes the saved position, for `rewind` to go to. Throws `UsageError` if the seed differs.
  void load(const SavedRun& saved, const LogSink& log);

 private:
  struct Fetched {
    Task::Indices indices;
    std::future<Task::Batch> batch;
  };

  void fetch_ahead(int64_t micro_batch_size, at::Device device);

  const Task& task_;
  int64_t seed_;
  bool shuffle_;
  bool drop_last_;
  DistributedSampler sampler_;
  DistributedSampler::Position position_;
  std::optional<DistributedSampler> look_ahead_;  ///< Set if it is to fetch ahead.
  std::optional<Fetched> fetched_;
};

}  // namespace tessera::trainer
