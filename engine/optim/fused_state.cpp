#include "engine/optim/fused_state.h"

#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/optim.h>

#include <algorithm>
#include <cmath>

#include "tessera/error.h"

namespace tessera::optim {
namespace {

using torch::optim::AdagradParamState;
using torch::optim::AdamParamState;
using torch::optim::AdamWParamState;
using torch::optim::RMSpropParamState;
using torch::optim::SGDParamState;

/// It refuses to be saved or copied, since that would keep none of the state.
template <class Entry>
struct StandIn : Entry {
  void serialize(torch::serialize::InputArchive& /*archive*/) override { refuse_archives(); }
  void serialize(torch::serialize::OutputArchive& /*archive*/) const override { refuse_archives(); }
  std::unique_ptr<OptimizerParamState> clone() const override { refuse_archives(); }
};

std::unique_ptr<OptimizerParamState> stand_in_for(const kernels::Rule& rule) {
  if (std::holds_alternative<kernels::Sgd>(rule)) return std::make_unique<StandIn<SGDParamState>>();
  if (std::holds_alternative<kernels::Adagrad>(rule)) {
    return std::make_unique<StandIn<AdagradParamState>>();
  }
  if (std::holds_alternative<kernels::RmsProp>(rule)) {
    return std::make_unique<StandIn<RMSpropParamState>>();
  }
  const auto* adam = std::get_if<kernels::Adam>(&rule);
  if (adam != nullptr && !adam->decoupled_decay) return std::make_unique<StandIn<AdamParamState>>();
  return std::make_unique<StandIn<AdamWParamState>>();
}

/// Nothing unless the entry's class suits the rule.
std::optional<FusedState::Fields> locate_fields(OptimizerParamState& entry,
                                                const kernels::Rule& rule) {
  using Fields = FusedState::Fields;
  if (auto* s = dynamic_cast<SGDParamState*>(&entry)) {
    if (std::holds_alternative<kernels::Sgd>(rule)) return Fields{nullptr, {&s->momentum_buffer()}};
  }
  if (auto* s = dynamic_cast<AdagradParamState*>(&entry)) {
    if (std::holds_alternative<kernels::Adagrad>(rule)) return Fields{&s->step(), {&s->sum()}};
  }
  if (auto* s = dynamic_cast<RMSpropParamState*>(&entry)) {
    if (!std::holds_alternative<kernels::RmsProp>(rule)) return {};
    return Fields{&s->step(), {&s->square_avg(), &s->momentum_buffer(), &s->grad_avg()}};
  }
  const auto moments = [&](auto& s) -> std::optional<Fields> {
    if (std::holds_alternative<kernels::Lion>(rule)) return Fields{&s.step(), {&s.exp_avg()}};
    if (!std::holds_alternative<kernels::Adam>(rule)) return {};
    return Fields{&s.step(), {&s.exp_avg(), &s.exp_avg_sq(), &s.max_exp_avg_sq()}};
  };
  if (auto* s = dynamic_cast<AdamParamState*>(&entry)) return moments(*s);
  if (auto* s = dynamic_cast<AdamWParamState*>(&entry)) return moments(*s);
  return {};
}

kernels::Rule widened(kernels::Rule rule) {
  if (auto* adam = std::get_if<kernels::Adam>(&rule)) adam->amsgrad = true;
  if (auto* sgd = std::get_if<kernels::Sgd>(&rule)) sgd->momentum = 1;
  if (auto* rms = std::get_if<kernels::RmsProp>(&rule)) {
    rms->momentum = 1;
    rms->centered = true;
  }
  return rule;
}

std::vector<std::string> keys_of(const kernels::Rule& rule) {
  std::vector<std::string> keys;
  if (!std::holds_alternative<kernels::Sgd>(rule)) keys.emplace_back("step");
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (const char* name = kernels::state_spec(rule).names.at(slot)) keys.emplace_back(name);
  }
  return keys;
}

}  // namespace

FusedState::FusedState(Optimizer& optimizer, std::string whom, const Model& model,
                       zero::Shards& shards)
    : optimizer_(optimizer),
      whom_(std::move(whom)),
      model_(model),
      shards_(shards),
      widest_(widened(rule_of(optimizer, optimizer.defaults()))),
      held_(model.parameters().size()) {
  const std::unique_ptr<OptimizerParamState> sample = stand_in_for(widest_);
  const OptimizerParamState& entry = *sample;
  stand_in_type_ = &typeid(entry);
}

FusedState::~FusedState() {
  auto& entries = optimizer_.state();
  std::vector<void*> keys;
  for (const auto& [key, entry] : entries) {
    const OptimizerParamState* held = entry.get();
    if (taken_over_ && held != nullptr && typeid(*held) == *stand_in_type_) keys.push_back(key);
  }
  for (void* key : keys) entries.erase(key);
}

OptimizerParamState* FusedState::entry_of(size_t parameter) const {
  const auto found =
      optimizer_.state().find(shards_.parameters()[parameter].tensor.unsafeGetTensorImpl());
  return found == optimizer_.state().end() ? nullptr : found->second.get();
}

bool FusedState::is_in_place(size_t parameter, const Shown& shown) const {
  const OptimizerParamState* entry = entry_of(parameter);
  // Another entry may have come to lie at the same address.
  return entry != nullptr && entry == shown.entry && typeid(*entry) == *stand_in_type_;
}

bool FusedState::is_intact(size_t parameter, const Shown& shown) const {
  if (!is_in_place(parameter, shown)) return false;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const at::Tensor* tensor = shown.fields.slots.at(slot);
    if (tensor == nullptr) continue;
    if (!tensor->is_same(shown.slots.at(slot))) return false;
    if (tensor->defined() && has_values(*tensor)) return false;
  }
  return shown.fields.steps == nullptr || *shown.fields.steps == shown.steps;
}

void FusedState::take_over() {
  taken_over_ = true;
  show();
}

bool FusedState::is_edited() const {
  const auto intact = [&](const auto& each) { return is_intact(each.first, each.second); };
  return taken_over_ &&
         (optimizer_.state().size() != shown_.size() || !std::ranges::all_of(shown_, intact));
}

std::vector<StateChange> FusedState::edits() const {
  std::vector<StateChange> changes;
  for (const auto& [index, shown] : shown_) {
    if (is_intact(index, shown)) continue;
    OptimizerParamState* entry = entry_of(index);
    changes.push_back(entry != nullptr ? edit_of(index, *entry) : StateChange{index});
  }
  for (const OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      const std::optional<size_t> index = model_.find(tensor);
      if (!index || shown_.contains(*index)) continue;
      if (OptimizerParamState* entry = entry_of(*index)) changes.push_back(edit_of(*index, *entry));
    }
  }
  return changes;
}

StateChange FusedState::edit_of(size_t index, OptimizerParamState& entry) const {
  const zero::Parameter& parameter = shards_.parameters()[index];
  const std::optional<Fields> fields = locate_fields(entry, widest_);
  if (!fields) {
    refuse_state(whom_, parameter,
                 "is a " + c10::demangle(typeid(entry).name()) + "; give it that optimizer's own");
  }
  StateChange change{index, StateChange::Kind::copy};
  if (fields->steps != nullptr) {
    change.values.insert("step", at::scalar_tensor(*fields->steps, at::kLong));
  }
  const auto shown = shown_.find(index);
  const bool in_place = shown != shown_.end() && is_in_place(index, shown->second);
  bool is_unused = fields->steps != nullptr && *fields->steps == 0;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const at::Tensor* tensor = fields->slots.at(slot);
    if (tensor == nullptr) continue;
    const char* name = kernels::state_spec(widest_).names.at(slot);
    if (!tensor->defined()) {
      change.values.insert(name, at::scalar_tensor(0, at::kFloat));
    } else if (has_values(*tensor)) {
      change.values.insert(name, tensor->detach());
      is_unused = is_unused && tensor->eq(first_value(slot)).all().item<bool>();
    } else if (in_place && tensor->is_same(shown->second.slots.at(slot))) {
      is_unused = false;
    } else {
      refuse_state(whom_, parameter,
                   "was copied or moved within state(), which lacks its values; pass what "
                   "Engine::get_optimizer_state gives to Engine::set_optimizer_state");
    }
  }
  return is_unused ? StateChange{index} : change;
}

void FusedState::show() {
  if (!taken_over_) return;
  std::erase_if(shown_, [&](const auto& each) {
    if (held_[each.first] && is_intact(each.first, each.second)) return false;
    optimizer_.state().erase(shards_.parameters()[each.first].tensor.unsafeGetTensorImpl());
    return true;
  });
  for (auto& [index, shown] : shown_) {
    shown.steps = shards_.parameters()[index].steps;
    if (shown.fields.steps != nullptr) *shown.fields.steps = shown.steps;
  }
  const auto held = static_cast<size_t>(std::ranges::count(held_, true));
  if (shown_.size() == held && optimizer_.state().size() == held) return;
  for (const OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      const std::optional<size_t> index = model_.find(tensor);
      if (index && !held_[*index]) optimizer_.state().erase(tensor.unsafeGetTensorImpl());
    }
  }
  for (size_t index = 0; index < held_.size(); ++index) {
    if (held_[index] && !shown_.contains(index)) show_anew(index);
  }
}

void FusedState::show_anew(size_t index) {
  const zero::Parameter& parameter = shards_.parameters()[index];
  std::unique_ptr<OptimizerParamState> entry = stand_in_for(widest_);
  Shown shown{entry.get(), *locate_fields(*entry, widest_), parameter.steps};
  if (shown.fields.steps != nullptr) *shown.fields.steps = shown.steps;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    at::Tensor* tensor = shown.fields.slots.at(slot);
    if (tensor != nullptr) *tensor = shown.slots.at(slot) = stand_in_tensor(parameter);
  }
  optimizer_.state()[parameter.tensor.unsafeGetTensorImpl()] = std::move(entry);
  shown_[index] = std::move(shown);
}

void FusedState::check(std::span<const StateChange> changes) {
  constexpr double kMostSteps = 1e15;
  const std::vector<std::string> keys = keys_of(widest_);
  for (const StateChange& change : changes) {
    const zero::Parameter& parameter = shards_.parameters()[change.parameter];
    for (const auto& item : change.values) {
      const at::Tensor& value = item.value();
      if (std::ranges::count(keys, item.key()) == 0) {
        refuse_state(whom_, parameter,
                     "has no \"" + item.key() + "\"; choose from " + c10::Join(", ", keys));
      }
      if (item.key() == "step") {
        const double steps = value.dim() == 0 ? value.item<double>() : -1;
        if (steps >= 0 && steps <= kMostSteps && steps == std::floor(steps)) continue;
        refuse_state(whom_, parameter, "got a \"step\" that is no count; give one whole number");
      }
      if (value.dim() == 0 || value.sizes() == at::IntArrayRef(parameter.sizes)) continue;
      refuse_state(whom_, parameter,
                   c10::str("got \"", item.key(), "\" in the shape ", value.sizes(),
                            "; give it the parameter's, ", at::IntArrayRef(parameter.sizes)));
    }
  }
}

double FusedState::first_value(int slot) const {
  const auto* adagrad = std::get_if<kernels::Adagrad>(&widest_);
  return adagrad != nullptr && slot == 0 ? adagrad->initial_accumulator_value : 0;
}

void FusedState::fill(const zero::Parameter& parameter, int slot, double value) {
  zero::Unit& unit = *parameter.unit;
  if (value == 0 && !unit.has_state(slot)) return;
  const auto options = at::dtype(unit.full_precision()).device(unit.placement().state.device);
  const zero::Range owned = parameter.range & unit.owned();
  for (const zero::Range& part : owned.chunks(shards_.context().options().chunk_numel)) {
    unit.state(slot).write(part, at::full({part.size()}, value, options));
  }
}

void FusedState::make(const StateChange& change) {
  zero::Parameter& parameter = shards_.parameters()[change.parameter];
  const bool held = held_[change.parameter];
  if (change.removes() && !held) return;
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const char* name = kernels::state_spec(widest_).names.at(slot);
    if (name == nullptr) continue;
    const at::Tensor* value = change.values.find(name);
    if (value == nullptr) {
      if (change.removes() || !held) fill(parameter, slot, held ? 0 : first_value(slot));
    } else if (value->dim() == 0) {
      fill(parameter, slot, value->item<double>());
    } else {
      const at::ScalarType dtype = parameter.unit->full_precision();
      at::Tensor flat;
      if (shards_.ranks().rank() == change.from) {
        flat = parameter.flatten(*value).to(at::kCPU, dtype);
      }
      shards_.distribute(parameter, change.from, flat, dtype,
                         [&](zero::Range part, const at::Tensor& values) {
                           parameter.unit->state(slot).write(part, values);
                         });
    }
  }
  held_[change.parameter] = !change.removes();
  if (change.removes()) {
    parameter.steps = 0;
  } else if (const at::Tensor* steps = change.values.find("step")) {
    parameter.steps = steps->item<int64_t>();
  } else if (std::holds_alternative<kernels::Sgd>(widest_)) {
    parameter.steps = std::max<int64_t>(parameter.steps, 1);  // Its first would set the momentum.
  }
}

void FusedState::apply(std::span<const StateChange> changes) {
  shards_.ranks().order().run_collectives("the new state of " + whom_, [&] {
    for (const StateChange& change : changes) make(change);
    shards_.context().finish();
  });
}

StateDict FusedState::read(size_t index, const OptimizerOptions& options) {
  StateDict state;
  if (!held_[index]) return state;
  const zero::Parameter& parameter = shards_.parameters()[index];
  const kernels::Rule rule = rule_of(optimizer_, options);
  if (!std::holds_alternative<kernels::Sgd>(rule)) {
    state.insert("step", at::scalar_tensor(parameter.steps, at::kLong));
  }
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const char* name = kernels::state_spec(rule).names.at(slot);
    if (name == nullptr) continue;
    shards_.ranks().order().run_collectives(name, [&] {
      const auto read_part = [&](zero::Range part) {
        return parameter.unit->state(slot).read(part, at::kCPU);
      };
      state.insert(
          name, parameter.shape(shards_.collect(parameter, zero::kEveryRank, at::kCPU, read_part)));
    });
  }
  return state;
}

}  // namespace tessera::optim
