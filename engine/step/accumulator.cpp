#include "engine/step/accumulator.h"

#include <cmath>
#include <string>

#include "tessera/error.h"

namespace tessera {

Accumulator::Accumulator(const config::BatchSettings& batch, Config& config, const Model& model,
                         zero::ShardedModel& sharded, const GradScaler& scaler, bool keeps_losses)
    : configured_(batch),
      batch_(batch),
      config_(config),
      model_(model),
      sharded_(sharded),
      scaler_(scaler),
      ranks_(sharded.ranks().size()),
      keeps_losses_(keeps_losses) {}

void Accumulator::write_batch_to_config() {
  config_.set("train_batch_size", batch_.global)
      .set("train_micro_batch_size_per_gpu", batch_.micro)
      .set("gradient_accumulation_steps", batch_.accumulation);
}

void Accumulator::require_empty() const {
  if (empty()) return;
  throw UsageError(
      "the batch size cannot change inside an accumulation window; change it after an update");
}

void Accumulator::set_batch_size(int64_t size) {
  require_empty();
  const int64_t per_step = batch_.micro * ranks_;
  if (size <= 0 || size % per_step != 0) {
    throw UsageError("set_train_batch_size: " + std::to_string(size) +
                     " does not fit the micro-batch and the ranks; choose a multiple of " +
                     std::to_string(per_step));
  }
  batch_.global = size;
  batch_.accumulation = size / per_step;
  write_batch_to_config();
}

void Accumulator::set_micro_batch_size(int64_t size) {
  require_empty();
  if (size <= 0) throw UsageError("set_train_micro_batch_size: choose a size of 1 or more");
  batch_.micro = size;
  batch_.global = size * batch_.accumulation * ranks_;
  write_batch_to_config();
}

bool Accumulator::at_boundary() const {
  return window_.closing || forced_.value_or(!batch_.managed_accumulation ||
                                             window_.micro_steps + 1 >= batch_.accumulation);
}

bool Accumulator::expects_update() const {
  // A program that accumulates by itself does not say when it is done, and a wrong guess would cost
  // an all-reduce.
  const bool is_guess = !batch_.managed_accumulation && batch_.accumulation > 1 && !window_.closing;
  return at_boundary() && !(is_guess && sharded_.plan().has_replicas());
}

int64_t Accumulator::samples() const {
  return window_.micro_steps *
         (batch_.managed_accumulation ? batch_.micro * ranks_ : batch_.global);
}

BatchWeight Accumulator::weigh(std::optional<double> given) const {
  if (given) return {*given, *given};
  // Without managed accumulation, one step stands for all the micro-batches of the config.
  const auto batches = static_cast<double>(batch_.managed_accumulation ? 1 : batch_.accumulation);
  return {1, window_.counted ? 0 : batches, true};
}

bool Accumulator::can_hold_gradients() const {
  return !sharded_.plan().shards_gradients() && ranks_ > 1;
}

bool Accumulator::no_sync() const {
  return empty() ? can_hold_gradients() && !at_boundary() : window_.no_sync;
}

void Accumulator::begin_backward(std::span<const BatchWeight> weights, bool last) {
  const BatchWeight& own = weights[sharded_.ranks().rank()];
  window_.no_sync = no_sync();
  window_.started = window_.awaits_step = window_.backward_failed = true;
  window_.counted |= own.implied;
  window_.contributed |= own.factor > 0;
  double sum = 0;
  for (const BatchWeight& weight : weights) {
    window_.total += weight.counted;
    sum += weight.factor;
  }
  if (window_.unit == 0 && sum > 0) {
    window_.unit = std::exp2(std::ceil(std::log2(sum * static_cast<double>(batch_.accumulation))));
  }
  std::vector<double> factors;
  factors.reserve(weights.size());
  for (const BatchWeight& weight : weights) {
    factors.push_back(weight.factor > 0 ? weight.factor / window_.unit : 0);
  }
  sharded_.reducer().begin(
      {.factors = std::move(factors),
       .no_sync = window_.no_sync,
       .sends = !window_.no_sync || at_boundary(),
       .last = last,
       .window_weight = window_.total > 0 && window_.unit > 0 ? window_.total / window_.unit : 1});
}

void Accumulator::end_backward(const at::Tensor& loss, const BatchWeight& own) {
  if ((keeps_losses_ || keeps_losses_anyway_) && own.factor > 0) {
    window_.losses.emplace_back(loss, own.factor);
    window_.loss_weight += own.counted;
  }
  window_.backward_failed = false;
}

void Accumulator::require_complete_gradients() const {
  if (!window_.backward_failed) return;
  throw UsageError(
      "an earlier backward failed part of the way, so this window's gradients are incomplete; call "
      "Engine::zero_grad on every rank, and go on with the next batch");
}

void Accumulator::require_stored_gradients() const {
  if (!sharded_.context().lost_writes().has(offload::Written::gradients)) return;
  sharded_.context().finish();
  throw UsageError(
      "an earlier write to a swap file failed, so this window's gradients are incomplete; call "
      "Engine::zero_grad on every rank, and go on with the next batch");
}

LossSum Accumulator::loss() const {
  LossSum sum{.weight = window_.loss_weight};
  for (const auto& [loss, factor] : window_.losses)
    sum.weighted += factor * loss.get().item<double>();
  return sum;
}

double Accumulator::mean_of(const LossSum& all) const {
  return all.weight > 0 ? all.weighted / all.weight * (batch_.sum_over_ranks ? ranks_ : 1) : NAN;
}

std::optional<double> Accumulator::mean_factor() const {
  if (window_.total == 0) return {};
  return window_.unit / window_.total * (batch_.sum_over_ranks ? ranks_ : 1);
}

void Accumulator::end_micro_step() {
  ++window_.micro_steps;
  window_.awaits_step = window_.counted = false;
}

void Accumulator::reset() {
  sharded_.hooks().clear_placeholders();
  sharded_.reducer().clear();
  sharded_.context().lost_writes().forget(offload::Written::gradients);
  window_ = {};
}

void Accumulator::discard() {
  if (sharded_.context().lost_writes().has(offload::Written::gradients))
    sharded_.context().recover();
  reset();
}

}  // namespace tessera
