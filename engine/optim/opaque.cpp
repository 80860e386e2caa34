#include "engine/optim/opaque.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace tessera::optim {

using zero::Parameter;

at::Device opaque_device(const zero::Plan& plan) {
  return plan.offloaded_state ? at::kCPU : plan.device;
}

OpaqueStepper::OpaqueStepper(Optimizer& optimizer, zero::Shards& shards, bool per_tensor)
    : optimizer_(optimizer),
      shards_(shards),
      per_tensor_(per_tensor),
      spreads_(per_tensor),
      load_(shards.ranks().size()) {}

void OpaqueStepper::place(std::span<const size_t> parameters) {
  std::vector<const Parameter*> fresh;
  for (const size_t index : parameters) {
    if (!ranks_.contains(index)) fresh.push_back(&shards_.parameters()[index]);
  }
  // Frozen ones last, so that they do not unbalance those that train.
  std::ranges::stable_sort(fresh, std::greater(), [](const Parameter* each) {
    return std::pair(each->tensor.requires_grad(), each->range.size());
  });
  for (const Parameter* parameter : fresh) {
    const auto lightest = spreads_ ? std::ranges::min_element(load_) : load_.begin();
    *lightest += parameter->range.size();
    ranks_[parameter->index] = static_cast<int>(lightest - load_.begin());
  }
}

void OpaqueStepper::assign(const std::map<size_t, int>& ranks) {
  spreads_ = true;
  for (const auto& [index, rank] : ranks) ranks_[index] = rank;
  std::ranges::fill(load_, 0);
  for (const auto& [index, rank] : ranks_) {
    load_[rank] += shards_.parameters()[index].range.size();
  }
}

void OpaqueStepper::gather() {
  for (auto& entry : ranks_) entry.second = 0;
  assign({});
  spreads_ = false;
}

void OpaqueStepper::step(std::span<const size_t> parameters, double gradient_scale) {
  Loan loan(*this, parameters, std::vector(shards_.parameters().size(), true), gradient_scale);
  loan.lend();
  if (runs_here()) {
    timed(shards_.context().options().spans, offload::Lane::compute, "update", "whole tensors", 0,
          [&] { optimizer_.step(); });
  }
  loan.take_back();
  if (!spreads_) share_options();
  loan.write_back();
}

void OpaqueStepper::share_options() {
  const std::vector<CommonOptions> options =
      shards_.ranks().order().all_gather("the optimizer's options", common_options(optimizer_))[0];
  if (!runs_here()) set_common_options(optimizer_, options);
}

Loan::Loan(const OpaqueStepper& stepper, std::span<const size_t> parameters,
           const std::vector<bool>& used, double gradient_scale)
    : stepper_(stepper), shards_(stepper.shards_), device_(opaque_device(shards_.plan())) {
  shards_.ranks().order().run_collectives("the way to the optimizer", [&] {
    for (const size_t index : parameters) {
      const Parameter& parameter = *parameters_.emplace_back(&shards_.parameters()[index]);
      const auto read = [&](zero::Range part) {
        return zero::read_floats(parameter.unit->gradients(), part, device_).mul_(gradient_scale);
      };
      const int rank = stepper.rank_of(index);
      written_.push_back(used[index] || parameter.tensor.requires_grad());
      weights_.push_back(shards_.collect_values(parameter, rank, device_));
      gradients_.push_back(used[index] ? shards_.collect(parameter, rank, device_, read)
                                       : at::Tensor());
      if (!weights_.back().defined()) continue;
      bytes_ += (used[index] ? 2 : 1) * static_cast<int64_t>(weights_.back().nbytes());
    }
  });
  shards_.context().tracker().count(MemoryKind::buffers, offload::tier_of(device_), bytes_);
}

Loan::~Loan() {
  restore_parameters();
  shards_.context().tracker().count(MemoryKind::buffers, offload::tier_of(device_), -bytes_);
}

void Loan::lend() {
  is_lent_ = true;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!weights_[i].defined()) continue;
    const Parameter& parameter = *parameters_[i];
    parameter.tensor.set_data(parameter.shape(weights_[i]));
    if (!gradients_[i].defined()) continue;
    parameter.tensor.mutable_grad() = parameter.shape(std::exchange(gradients_[i], {}));
  }
}

void Loan::take_back() {
  // The optimizer may have given a parameter new memory instead of changing the old.
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!weights_[i].defined()) continue;
    const Parameter& parameter = *parameters_[i];
    weights_[i] = parameter.flatten(parameter.tensor).to(device_, parameter.unit->full_precision());
  }
  restore_parameters();
}

void Loan::restore_parameters() {
  if (!std::exchange(is_lent_, false)) return;
  for (const Parameter* parameter : parameters_) {
    parameter->tensor.mutable_grad().reset();
    parameter->move_back();
  }
}

void Loan::write_back() {
  shards_.ranks().order().run_collectives("the way back from the optimizer", [&] {
    std::vector<zero::Unit*> units;
    std::unordered_set<const zero::Unit*> listed;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Parameter& parameter = *parameters_[i];
      if (!written_[i]) continue;
      shards_.distribute_values(parameter, stepper_.rank_of(parameter.index), weights_[i],
                                at::dtype(parameter.unit->full_precision()).device(device_));
      if (listed.insert(parameter.unit).second) units.push_back(parameter.unit);
    }
    for (zero::Unit* unit : units) shards_.all_gather_weights(*unit);
    shards_.context().finish();
  });
}

}  // namespace tessera::optim
