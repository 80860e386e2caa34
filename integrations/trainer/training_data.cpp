#include "integrations/trainer/training_data.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#include "integrations/trainer/run_folder.h"

namespace tessera::trainer {

TrainingData::TrainingData(const Task& task, const World& world, const TrainerArguments& arguments)
    : task_(task),
      seed_(arguments.seed),
      shuffle_(arguments.shuffle),
      drop_last_(arguments.drop_last),
      sampler_(task.size(), world, {.seed = seed_, .shuffle = shuffle_}) {
  if (!arguments.fetch_ahead) return;
  look_ahead_.emplace(task.size(), world, SamplerOptions{.seed = seed_, .shuffle = shuffle_});
}

void TrainingData::rewind(int64_t batch_size) {
  fetched_.reset();
  sampler_.seek(position_);
  end_step(batch_size);
}

TrainingData::MicroBatch TrainingData::next(int64_t micro_batch_size, at::Device device) {
  const Task::Indices indices = sampler_.next(micro_batch_size).value();
  const int64_t samples = sampler_.advance();
  const bool ends_epoch = sampler_.position().epoch != position_.epoch;
  // A callback may have changed the batch size since.
  if (fetched_ && fetched_->indices != indices) fetched_.reset();
  std::optional<Fetched> fetched = std::exchange(fetched_, {});
  Task::Batch batch = fetched ? fetched->batch.get() : task_.fetch(indices);
  if (look_ahead_ && !ends_epoch) fetch_ahead(micro_batch_size, device);
  return {.batch = std::move(batch), .samples = samples, .ends_epoch = ends_epoch};
}

void TrainingData::fetch_ahead(int64_t micro_batch_size, at::Device device) {
  look_ahead_->seek(sampler_.position());
  const Task::Indices indices = look_ahead_->next(micro_batch_size).value();
  const auto fetch = [&task = task_, indices, device] {
    const c10::DeviceGuard on_device(device);  // See Note [The device of a thread].
    return task.fetch(indices);
  };
  fetched_ = Fetched{indices, std::async(std::launch::async, fetch)};
}

void TrainingData::pause_fetching() const {
  if (fetched_) fetched_->batch.wait();
}

void TrainingData::end_step(int64_t batch_size) {
  position_ = sampler_.position();
  const int64_t left = static_cast<int64_t>(task_.size()) - position_.samples;
  if (!drop_last_ || left >= batch_size) return;
  position_ = {position_.epoch + 1, 0};
  sampler_.seek(position_);
}

void TrainingData::save(Config& state) const {
  state.set("trainer.epoch", position_.epoch)
      .set("trainer.samples", position_.samples)
      .set("trainer.size", task_.size())
      .set("trainer.seed", seed_)
      .set("trainer.shuffle", shuffle_)
      .set("trainer.drop_last", drop_last_);
}

void TrainingData::load(const SavedRun& saved, const LogSink& log) {
  require_saved(saved.state, "trainer.seed", seed_);
  const auto size = static_cast<int64_t>(task_.size());
  position_ = saved.position(size, shuffle_);
  if (!saved.had_other_data(size, shuffle_)) return;
  log(LogLevel::notice, "the saved run had other data, or another order; its epoch starts afresh");
}

}  // namespace tessera::trainer
