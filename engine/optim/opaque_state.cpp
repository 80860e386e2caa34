// How an opaque optimizer's `state()` is watched and read. own_entries.cpp writes to it.

#include "engine/optim/opaque_state.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "engine/optim/serialized_state.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

/// A stand-in's whole numbers. Its others are NaN.
constexpr int64_t kUnknownCount = -1;

/// Undefined unless the field is a number or a tensor.
at::Tensor value_of(const checkpoints::Json& field, const SerializedState& contents) {
  if (field.is_number_integer()) return at::scalar_tensor(field.get<int64_t>(), at::kLong);
  if (field.contains("double")) {
    return at::scalar_tensor(checkpoints::to_double(field["double"]), at::kDouble);
  }
  const bool is_tensor = field.contains("tensor") && !field["tensor"].is_null();
  return is_tensor ? contents.tensor_of(field["tensor"]).detach() : at::Tensor();
}

bool is_unknown(const checkpoints::Json& field) {
  return field == kUnknownCount ||
         (field.contains("double") && std::isnan(checkpoints::to_double(field["double"])));
}

std::string archive_of(const OptimizerParamState& entry) {
  const SerializedState contents(entry);  // Throws with the remedy.
  torch::serialize::OutputArchive archive;
  entry.serialize(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

}  // namespace

OpaqueState::OpaqueState(Optimizer& optimizer, std::string whom, const OpaqueStepper& stepper,
                         zero::Shards& shards, bool is_new)
    : optimizer_(optimizer),
      whom_(std::move(whom)),
      stepper_(stepper),
      shards_(shards),
      is_new_(is_new),
      held_(shards.parameters().size()),
      seen_(shards.parameters().size()) {}

OpaqueState::~OpaqueState() {
  for (size_t index = 0; index < seen_.size(); ++index) {
    if (seen_[index].is_stand_in() && is_intact(index)) optimizer_.state().erase(address_of(index));
  }
}

void* OpaqueState::address_of(size_t parameter) const {
  return shards_.parameters()[parameter].tensor.unsafeGetTensorImpl();
}

OptimizerParamState* OpaqueState::entry_of(size_t parameter) const {
  const auto found = optimizer_.state().find(address_of(parameter));
  return found == optimizer_.state().end() ? nullptr : found->second.get();
}

bool OpaqueState::is_here(size_t parameter) const {
  return stepper_.rank_of(parameter) == shards_.ranks().rank();
}

bool OpaqueState::is_intact(size_t parameter) const {
  const Seen& seen = seen_[parameter];
  if (entry_of(parameter) != seen.entry) return false;
  return !seen.is_stand_in() || (seen.tensor.use_count() >= seen.uses && !has_values(seen.tensor));
}

void OpaqueState::take_over() {
  for (const auto& placed : stepper_.ranks()) {
    if (const auto* entry = entry_of(placed.first)) remember_first(placed.first, *entry);
  }
  taken_over_ = true;
  note_entries();
}

bool OpaqueState::is_edited() const {
  const auto intact = [&](const auto& placed) { return is_intact(placed.first); };
  return taken_over_ && !std::ranges::all_of(stepper_.ranks(), intact);
}

std::vector<StateChange> OpaqueState::edits() const {
  std::vector<StateChange> changes;
  for (const auto& placed : stepper_.ranks()) {
    if (!is_intact(placed.first)) changes.push_back(edit_of(placed.first));
  }
  return changes;
}

StateChange OpaqueState::edit_of(size_t index) const {
  using Kind = StateChange::Kind;
  const OptimizerParamState* entry = entry_of(index);
  if (entry == nullptr) return {index};
  SerializedState contents;
  try {
    contents = SerializedState(*entry);
  } catch (const UsageError&) {
    return {index, is_here(index) ? Kind::made : Kind::unreadable};
  }
  const Seen& seen = seen_[index];
  const bool was_stand_in = seen.is_stand_in() && entry == seen.entry;
  for (const at::Tensor& tensor : contents.tensors) {
    if (has_values(tensor) || (was_stand_in && tensor.is_same(seen.tensor))) continue;
    optimizer_.state().erase(address_of(index));
    refuse_state(whom_, shards_.parameters()[index],
                 "was copied or moved from an entry whose values another rank has; pass what "
                 "Engine::get_optimizer_state gives to Engine::set_optimizer_state");
  }
  if (is_here(index)) return {index, Kind::made};
  StateChange change{index, Kind::copy};
  for (const auto& [key, field] : checkpoints::members_of(contents.tree)) {
    const at::Tensor value = value_of(field, contents);
    if (!value.defined()) {
      if (!was_stand_in && !field.contains("tensor")) return {index, Kind::unreadable};
    } else if (has_values(value) && !(was_stand_in && is_unknown(field))) {
      change.values.insert(key, value);
    }
  }
  return change;
}

void OpaqueState::show() {
  if (!taken_over_) return;
  for (const auto& placed : stepper_.ranks()) {
    const size_t index = placed.first;
    if (is_here(index)) continue;
    if (!is_intact(index) || (seen_[index].is_stand_in() && !held_[index])) {
      optimizer_.state().erase(address_of(index));
    }
  }
  note_entries();
}

void OpaqueState::note_entries() {
  for (const auto& placed : stepper_.ranks()) {
    if (!is_intact(placed.first)) seen_[placed.first] = {entry_of(placed.first)};
  }
  if (!can_stand_in_) return;
  try {
    add_stand_ins();
  } catch (const std::exception&) {
    can_stand_in_ = false;  // Its entries cannot be cloned, or do not serialise themselves.
  }
}

void OpaqueState::add_stand_ins() {
  const OptimizerParamState* model = nullptr;
  std::vector<size_t> lacking;
  for (const auto& placed : stepper_.ranks()) {
    const size_t index = placed.first;
    const OptimizerParamState* entry = seen_[index].entry;
    if (entry == nullptr) {
      if (held_[index] && !is_here(index)) lacking.push_back(index);
    } else if (model == nullptr) {
      model = entry;
    } else if (typeid(*entry) != typeid(*model)) {
      return;  // There is no telling which class the others have.
    }
  }
  if (model == nullptr || lacking.empty()) return;
  SerializedState hollow(*model);
  for (checkpoints::Json& field : hollow.tree) {
    if (field.is_number_integer()) field = kUnknownCount;
    if (field.contains("double")) field["double"] = checkpoints::from_double(NAN);
  }
  for (const size_t index : lacking) {
    Seen seen{nullptr, stand_in_tensor(shards_.parameters()[index])};
    Entry entry = model->clone();
    std::ranges::fill(hollow.tensors, seen.tensor);
    hollow.load_into(*entry);
    std::ranges::fill(hollow.tensors, at::Tensor());
    seen.entry = entry.get();
    seen.uses = seen.tensor.use_count();
    optimizer_.state()[address_of(index)] = std::move(entry);
    seen_[index] = std::move(seen);
  }
}

void OpaqueState::run(const std::function<void()>& work) {
  std::vector<std::pair<size_t, Entry>> hidden;
  for (size_t index = 0; index < seen_.size(); ++index) {
    if (!seen_[index].is_stand_in() || !is_intact(index)) continue;
    hidden.emplace_back(index, std::move(optimizer_.state()[address_of(index)]));
    optimizer_.state().erase(address_of(index));
  }
  const auto put_back = c10::make_scope_exit([&] {
    for (auto& [index, entry] : hidden) {
      if (entry_of(index) == nullptr && held_[index] && !is_here(index)) {
        optimizer_.state()[address_of(index)] = std::move(entry);
      }
    }
    if (taken_over_) note_entries();
  });
  work();
}

StateDict OpaqueState::read(size_t parameter, const OptimizerOptions& /*options*/) {
  const OptimizerParamState* entry = is_here(parameter) ? entry_of(parameter) : nullptr;
  const std::vector<std::string> archives = shards_.ranks().order().all_gather(
      "the optimizer's state", entry != nullptr ? archive_of(*entry) : "");
  const std::string& bytes = archives[stepper_.rank_of(parameter)];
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
