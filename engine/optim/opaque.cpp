#include "engine/optim/opaque.h"

#include <c10/util/ScopeExit.h>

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

void OpaqueStepper::step(std::span<const size_t> parameters, float gradient_scale) {
  const at::Device device = opaque_device(shards_.plan());
  zero::CollectiveOrder& order = shards_.ranks().order();
  std::vector<at::Tensor> masters(parameters.size());
  std::vector<at::Tensor> gradients(parameters.size());
  const auto each_parameter = [&](const auto& visit) {
    for (size_t i = 0; i < parameters.size(); ++i) visit(i, shards_.parameters()[parameters[i]]);
  };
  int64_t bytes = 0;
  order.run_collectives("the way to the optimizer", [&] {
    each_parameter([&](size_t i, const Parameter& parameter) {
      const int rank = rank_of(parameter.index);
      masters[i] = shards_.collect_values(parameter, rank, device);
      gradients[i] = shards_.collect(parameter, rank, device, [&](zero::Range part) {
        return zero::read_floats(parameter.unit->gradients(), part, device).mul_(gradient_scale);
      });
      if (masters[i].defined()) bytes += 2 * static_cast<int64_t>(masters[i].nbytes());
    });
  });
  offload::MemoryTracker& tracker = shards_.context().tracker();
  tracker.count(MemoryKind::buffers, offload::tier_of(device), bytes);
  const auto uncount = c10::make_scope_exit(
      [&] { tracker.count(MemoryKind::buffers, offload::tier_of(device), -bytes); });
  {
    const auto restore = c10::make_scope_exit([&] {
      each_parameter([](size_t /*i*/, const Parameter& parameter) {
        parameter.tensor.mutable_grad().reset();
        parameter.move_back();
      });
    });
    each_parameter([&](size_t i, const Parameter& parameter) {
      if (!masters[i].defined()) return;
      parameter.tensor.set_data(parameter.shape(masters[i]));
      parameter.tensor.mutable_grad() = parameter.shape(std::exchange(gradients[i], {}));
    });
    if (runs_here()) {
      timed(shards_.context().options().spans, offload::Lane::compute, "update", "whole tensors", 0,
            [&] { optimizer_.step(); });
    }
    // The optimizer may have given a parameter new memory instead of changing the old.
    each_parameter([&](size_t i, const Parameter& parameter) {
      if (masters[i].defined())
        masters[i] = parameter.flatten(parameter.tensor).to(device, at::kFloat);
    });
  }
  if (!spreads_) share_options();
  order.run_collectives("the way back from the optimizer", [&] {
    std::vector<zero::Unit*> units;
    std::unordered_set<const zero::Unit*> listed;
    each_parameter([&](size_t i, const Parameter& parameter) {
      shards_.distribute_values(parameter, rank_of(parameter.index), masters[i],
                                at::dtype(at::kFloat).device(device));
      if (listed.insert(parameter.unit).second) units.push_back(parameter.unit);
    });
    for (zero::Unit* unit : units) shards_.all_gather_weights(*unit);
    shards_.context().finish();
  });
}

void OpaqueStepper::share_options() {
  const std::vector<CommonOptions> options =
      shards_.ranks().order().all_gather("the optimizer's options", common_options(optimizer_))[0];
  if (!runs_here()) set_common_options(optimizer_, options);
}

}  // namespace tessera::optim
