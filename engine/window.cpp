#include "engine/window.h"

#include <cmath>
#include <string>

#include "tessera/error.h"

namespace tessera {

void Window::require_empty() const {
  if (empty()) return;
  throw UsageError(
      "the batch size cannot change inside an accumulation window; change it after an update");
}

void Window::set_batch_size(int64_t size) {
  require_empty();
  const int64_t per_step = batch_.micro * ranks_;
  if (size <= 0 || size % per_step != 0) {
    throw UsageError("set_train_batch_size: " + std::to_string(size) +
                     " does not fit the micro-batch and the ranks; choose a multiple of " +
                     std::to_string(per_step));
  }
  batch_.global = size;
  batch_.accumulation = size / per_step;
}

void Window::set_micro_batch_size(int64_t size) {
  require_empty();
  if (size <= 0) throw UsageError("set_train_micro_batch_size: choose a size of 1 or more");
  batch_.micro = size;
  batch_.global = size * batch_.accumulation * ranks_;
}

bool Window::at_boundary() const {
  return progress.closing || forced_.value_or(!batch_.managed_accumulation ||
                                              progress.micro_steps + 1 >= batch_.accumulation);
}

int64_t Window::samples() const {
  return progress.micro_steps *
         (batch_.managed_accumulation ? batch_.micro * ranks_ : batch_.global);
}

Weight Window::weigh(std::optional<double> given) const {
  if (given) return {*given, *given};
  // Without managed accumulation, one step stands for all the micro-batches of the config.
  const auto batches = static_cast<double>(batch_.managed_accumulation ? 1 : batch_.accumulation);
  return {1, progress.counted ? 0 : batches, true};
}

std::vector<float> Window::add(std::span<const Weight> weights, int rank) {
  progress.started = progress.awaits_step = true;
  progress.counted |= weights[rank].implied;
  double sum = 0;
  for (const Weight& weight : weights) {
    progress.total += weight.counted;
    sum += weight.factor;
  }
  if (progress.unit == 0 && sum > 0) {
    progress.unit = std::exp2(std::ceil(std::log2(sum * static_cast<double>(batch_.accumulation))));
  }
  std::vector<float> factors;
  for (const Weight& weight : weights) {
    factors.push_back(weight.factor > 0 ? static_cast<float>(weight.factor / progress.unit) : 0);
  }
  return factors;
}

std::optional<double> Window::mean_factor() const {
  if (progress.total == 0) return {};
  return progress.unit / progress.total * (batch_.sum_over_ranks ? ranks_ : 1);
}

void Window::end_micro_step() {
  ++progress.micro_steps;
  progress.awaits_step = progress.counted = false;
}

}  // namespace tessera
