#include "integrations/trainer/training_data.h"

#include <utility>

#include "integrations/trainer/run_folder.h"

namespace tessera::trainer {

TrainingData::TrainingData(const Task& task, const World& world, const TrainerArguments& arguments)
    : task_(task),
      seed_(arguments.seed),
      shuffle_(arguments.shuffle),
      drop_last_(arguments.drop_last),
      sampler_(task.size(), world, {.seed = seed_, .shuffle = shuffle_}) {}

void TrainingData::rewind(int64_t batch_size) {
  sampler_.seek(position_);
  end_step(batch_size);
}

TrainingData::MicroBatch TrainingData::next(int64_t micro_batch_size) {
  Task::Indices indices = sampler_.next(micro_batch_size).value();
  const int64_t samples = sampler_.advance();
  return {.indices = std::move(indices),
          .samples = samples,
          .ends_epoch = sampler_.position().epoch != position_.epoch};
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
