#include "engine/optim/opaque.h"

#include <c10/util/ScopeExit.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "tessera/error.h"

namespace tessera::optim {
namespace {

using zero::Parameter;

std::string serialise(const torch::optim::OptimizerParamState& state) {
  torch::serialize::OutputArchive archive;
  try {
    state.serialize(archive);
  } catch (const c10::Error&) {
    throw UsageError("the optimizer's state cannot be read; override serialize in " +
                     c10::demangle(typeid(state).name()));
  }
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

}  // namespace

at::Device opaque_device(const zero::Plan& plan) {
  return plan.offloaded_state ? at::kCPU : plan.device;
}

OpaqueStepper::OpaqueStepper(Optimizer& optimizer, zero::Shards& shards)
    : optimizer_(optimizer), shards_(shards), load_(shards.ranks().size()) {}

void OpaqueStepper::spread(std::span<const size_t> parameters) {
  std::vector<const Parameter*> fresh;
  for (const size_t index : parameters) {
    if (!ranks_.contains(index)) fresh.push_back(&shards_.parameters()[index]);
  }
  // Frozen ones last, so that they do not unbalance those that train.
  std::ranges::stable_sort(fresh, std::greater(), [](const Parameter* each) {
    return std::pair(each->tensor.requires_grad(), each->range.size());
  });
  for (const Parameter* parameter : fresh) {
    const auto lightest = std::ranges::min_element(load_);
    *lightest += parameter->range.size();
    ranks_[parameter->index] = static_cast<int>(lightest - load_.begin());
  }
}

void OpaqueStepper::assign(const std::map<size_t, int>& ranks) {
  for (const auto& [index, rank] : ranks) ranks_[index] = rank;
  std::ranges::fill(load_, 0);
  for (const auto& [index, rank] : ranks_) {
    load_[rank] += shards_.parameters()[index].range.size();
  }
}

void OpaqueStepper::step(std::span<const size_t> parameters, float gradient_scale) {
  const at::Device device = opaque_device(shards_.plan());
  zero::Sequencer& sequencer = shards_.ranks().sequencer();
  std::vector<at::Tensor> masters(parameters.size());
  std::vector<at::Tensor> gradients(parameters.size());
  const auto each_parameter = [&](const auto& visit) {
    for (size_t i = 0; i < parameters.size(); ++i) visit(i, shards_.parameters()[parameters[i]]);
  };
  int64_t bytes = 0;
  sequencer.lockstep("the way to the optimizer", [&] {
    each_parameter([&](size_t i, const Parameter& parameter) {
      const int rank = rank_of(parameter.index);
      masters[i] = shards_.collect_values(parameter, rank, device);
      gradients[i] = shards_.collect(parameter, rank, device, [&](zero::Range part) {
        return zero::read_floats(parameter.unit->gradients(), part, device).mul_(gradient_scale);
      });
      if (masters[i].defined()) bytes += 2 * static_cast<int64_t>(masters[i].nbytes());
    });
  });
  offload::Ledger& ledger = shards_.store().ledger();
  ledger.count(MemoryKind::buffers, offload::tier_of(device), bytes);
  const auto uncount = c10::make_scope_exit(
      [&] { ledger.count(MemoryKind::buffers, offload::tier_of(device), -bytes); });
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
    timed(shards_.store().options().spans, offload::Lane::compute, "update", "whole tensors", 0,
          [&] { optimizer_.step(); });
    // The optimizer may have given a parameter new memory instead of changing the old.
    each_parameter([&](size_t i, const Parameter& parameter) {
      if (masters[i].defined())
        masters[i] = parameter.flatten(parameter.tensor).to(device, at::kFloat);
    });
  }
  sequencer.lockstep("the way back from the optimizer", [&] {
    std::vector<zero::Unit*> units;
    each_parameter([&](size_t i, const Parameter& parameter) {
      shards_.distribute_values(parameter, rank_of(parameter.index), masters[i],
                                at::dtype(at::kFloat).device(device));
      if (std::ranges::count(units, parameter.unit) == 0) units.push_back(parameter.unit);
    });
    for (zero::Unit* unit : units) shards_.publish(*unit);
    shards_.store().finish();
  });
}

StateDict OpaqueStepper::read_state(size_t parameter) {
  const int holder = rank_of(parameter);
  const auto entry =
      optimizer_.state().find(shards_.parameters()[parameter].tensor.unsafeGetTensorImpl());
  const bool mine = holder == shards_.ranks().rank() && entry != optimizer_.state().end();
  const std::string bytes = shards_.ranks().sequencer().meet(
      "the optimizer's state", mine ? serialise(*entry->second) : "")[holder];
  StateDict state;
  if (bytes.empty()) return state;
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), at::kCPU);
  for (const std::string& key : archive.keys()) {
    c10::IValue value;
    archive.read(key, value);
    if (value.isTensor()) state.insert(key, value.toTensor());
    if (value.isInt()) state.insert(key, at::scalar_tensor(value.toInt(), at::kLong));
    if (value.isDouble()) state.insert(key, at::scalar_tensor(value.toDouble(), at::kDouble));
  }
  return state;
}

}  // namespace tessera::optim
