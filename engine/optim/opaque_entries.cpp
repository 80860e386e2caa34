// How an opaque optimizer's entries are restarted, changed and created, without knowing their
// class.

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "engine/optim/opaque_state.h"
#include "engine/optim/serialized_state.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

std::unique_ptr<OptimizerParamState> copy_with(const OptimizerParamState& entry,
                                               const SerializedState& contents) {
  std::unique_ptr<OptimizerParamState> copy = entry.clone();
  contents.load_into(*copy);
  return copy;
}

bool brings_values(const StateChange& change) {
  return change.kind == StateChange::Kind::set || change.kind == StateChange::Kind::copy;
}

/// Brings the larger tensors of a change to the rank `to`.
void send_values(StateChange& change, int to, zero::Ranks& ranks) {
  if (change.from == to) return;
  for (auto& item : change.values) {
    at::Tensor& value = item.value();
    if (value.dim() == 0 || value.numel() == 0) continue;
    std::vector<at::Tensor> sends(ranks.size());
    std::vector<at::Tensor> receives(ranks.size());
    if (ranks.rank() == change.from) sends[to] = value.cpu().contiguous();
    if (ranks.rank() == to) value = receives[change.from] = at::empty(value.sizes(), value.dtype());
    ranks.send_receive(at::kCPU, sends, receives);
  }
}

}  // namespace

void OpaqueState::remember_first(size_t parameter, const OptimizerParamState& entry) {
  Entry first;
  try {
    SerializedState contents(entry);
    const checkpoints::Json steps = contents.tree.value("step", checkpoints::Json());
    if (steps.is_number_integer() && steps > 0) return;  // It was built without this entry.
    bool is_plain = is_new_ || steps == 0;
    for (at::Tensor& tensor : contents.tensors) {
      if (!is_plain || tensor.numel() == 0) continue;
      const at::Tensor one = tensor.detach().as_strided({}, {}).clone();
      is_plain = tensor.eq(one).all().item<bool>();
      tensor = one.expand(tensor.sizes());
    }
    if (is_plain) first = copy_with(entry, contents);
  } catch (const std::exception&) {
    // Then it cannot be restarted, which is refused if it is ever asked for.
  }
  firsts_[parameter] = std::move(first);
}

void OpaqueState::restart(size_t parameter) {
  const auto first = firsts_.find(parameter);
  if (first == firsts_.end()) return void(optimizer_.state().erase(address_of(parameter)));
  SerializedState contents(*first->second);
  for (at::Tensor& tensor : contents.tensors) tensor = tensor.clone(at::MemoryFormat::Contiguous);
  optimizer_.state()[address_of(parameter)] = copy_with(*first->second, contents);
}

void OpaqueState::merge(const StateChange& change, SerializedState& contents,
                        bool rehearses) const {
  const zero::Parameter& parameter = shards_.parameters()[change.parameter];
  for (const auto& item : change.values) {
    const at::Tensor& value = item.value();
    const auto refuse = [&](const std::string& need) {
      refuse_state(whom_, parameter, "takes " + need + " as \"" + item.key() + "\"; give it that");
    };
    checkpoints::Json& field = contents.tree[item.key()];
    // Of a new field, the dtype tells what it is, as in `read`.
    const bool is_new_number = field.is_null() && value.dim() == 0;
    if (field.is_number_integer() || (is_new_number && !value.is_floating_point())) {
      const double number = value.dim() == 0 ? value.item<double>() : NAN;
      const bool counts = item.key() == "step";
      if (number != std::floor(number) || std::abs(number) > 1e15 || (counts && number < 0)) {
        refuse(counts ? "one count" : "one whole number");
      }
      field = static_cast<int64_t>(number);
    } else if (field.contains("double") || (is_new_number && value.dtype() == at::kDouble)) {
      if (value.dim() != 0) refuse("one number");
      field = {{"double", checkpoints::from_double(value.item<double>())}};
    } else if (field.is_null() || field.contains("tensor")) {
      at::Tensor old;
      if (!field.is_null() && !field["tensor"].is_null()) old = contents.tensor_of(field["tensor"]);
      at::IntArrayRef sizes = old.defined() ? old.sizes() : at::IntArrayRef(parameter.sizes);
      if (change.kind == StateChange::Kind::copy || (is_new_number && item.key() == "step")) {
        sizes = value.sizes();
      }
      if (value.dim() != 0 && value.sizes() != sizes) refuse(c10::str("the shape ", sizes));
      const at::TensorOptions options =
          old.defined() ? old.options()
                        : at::dtype(value.is_floating_point() ? parameter.unit->full_precision()
                                                              : value.scalar_type())
                              .device(opaque_device(shards_.plan()));
      const at::Tensor tensor =
          rehearses ? at::empty({}, options).expand(sizes) : at::empty(sizes, options).copy_(value);
      field = {{"tensor", contents.add(tensor)}};
    } else {
      refuse("neither a number nor a tensor");
    }
  }
}

/// Only an optimizer knows the class of its entries, so it is made to load them.
std::vector<OpaqueState::Entry> OpaqueState::create(const std::vector<const StateChange*>& changes,
                                                    bool rehearses) {
  std::remove_reference_t<decltype(optimizer_.state())> kept;
  std::vector<OptimizerParamGroup> groups(optimizer_.param_groups());
  const auto swap = [&] {
    optimizer_.state().swap(kept);
    optimizer_.param_groups().swap(groups);
  };
  swap();
  const auto swap_back = c10::make_scope_exit(swap);
  SerializedState all(optimizer_);
  if (!all.has_usual_layout()) {
    refuse_state(whom_, shards_.parameters()[changes.front()->parameter],
                 "does not exist yet, and that optimizer cannot load it; set it after an update, "
                 "or have its save and load call torch::optim::serialize");
  }
  for (const StateChange* change : changes) {
    SerializedState entry;
    if (keeps_moments(optimizer_) && change->kind == StateChange::Kind::set) {
      StateChange blank{change->parameter, change->kind};
      blank.values.insert("step", at::scalar_tensor(0, at::kLong));
      for (const char* key : {"exp_avg", "exp_avg_sq"}) {
        blank.values.insert(key, at::scalar_tensor(0, at::kFloat));
      }
      merge(blank, entry, rehearses);
    }
    merge(*change, entry, rehearses);
    checkpoints::for_each_tensor(entry.tree, [&](checkpoints::Json& stand_in) {
      stand_in = all.add(entry.tensor_of(stand_in));
    });
    const std::string key = key_of(shards_.parameters()[change->parameter].tensor);
    all.tree["state"]["archive"][key]["archive"] = std::move(entry.tree);
  }
  load_state(optimizer_, all.tree,
             [&](const checkpoints::Json& stand_in) { return all.tensor_of(stand_in); });
  std::vector<Entry> entries;
  entries.reserve(changes.size());
  for (const StateChange* change : changes) {
    entries.push_back(std::move(optimizer_.state().at(address_of(change->parameter))));
  }
  return entries;
}

void OpaqueState::write(std::span<const StateChange> changes, bool rehearses) {
  const auto require_keys = [&](const StateChange& change, const OptimizerParamState& entry) {
    const SerializedState contents(entry);
    for (const std::string& key : change.values.keys()) {
      if (contents.tree.contains(key)) continue;
      refuse_state(whom_, shards_.parameters()[change.parameter],
                   "has no \"" + key + "\"; use the names that Engine::get_optimizer_state gives");
    }
  };
  std::vector<const StateChange*> absent;
  for (const StateChange& change : changes) {
    if (!brings_values(change) || !is_here(change.parameter)) continue;
    OptimizerParamState* entry = entry_of(change.parameter);
    if (entry == nullptr) {
      absent.push_back(&change);
      continue;
    }
    SerializedState contents(*entry);
    merge(change, contents, rehearses);
    if (rehearses) {
      require_keys(change, *copy_with(*entry, contents));
    } else {
      contents.load_into(*entry);
    }
  }
  if (absent.empty()) return;
  std::vector<Entry> entries = create(absent, rehearses);
  for (size_t i = 0; i < absent.size(); ++i) {
    require_keys(*absent[i], *entries[i]);
    if (!rehearses) optimizer_.state()[address_of(absent[i]->parameter)] = std::move(entries[i]);
  }
}

void OpaqueState::check(std::span<const StateChange> changes) {
  for (const StateChange& change : changes) {
    const zero::Parameter& parameter = shards_.parameters()[change.parameter];
    if (change.kind == StateChange::Kind::unreadable) {
      refuse_state(whom_, parameter,
                   c10::str("was given to rank ", change.from, ", which cannot pass it on to rank ",
                            stepper_.rank_of(change.parameter), "; give it to every rank"));
    }
    const auto first = firsts_.find(change.parameter);
    if (change.kind == StateChange::Kind::restart && first != firsts_.end() && !first->second) {
      refuse_state(whom_, parameter,
                   "was there before the first update, and the engine cannot build it again; "
                   "erase or replace its entry in the optimizer's state()");
    }
  }
  try {
    write(changes, /*rehearses=*/true);
  } catch (const c10::Error& error) {
    throw UsageError(whom_ + " cannot take that state; give it all that get_optimizer_state " +
                     "gives after an update: " + error.what_without_backtrace());
  }
}

void OpaqueState::apply(std::span<const StateChange> changes) {
  std::vector<StateChange> arrived(changes.begin(), changes.end());
  shards_.ranks().order().run_collectives("the new state of " + whom_, [&] {
    for (StateChange& change : arrived) {
      send_values(change, stepper_.rank_of(change.parameter), shards_.ranks());
    }
  });
  for (const StateChange& change : arrived) {
    held_[change.parameter] = !change.removes();
    if (change.kind == StateChange::Kind::erase) {
      optimizer_.state().erase(address_of(change.parameter));
    } else if (change.removes() && is_here(change.parameter)) {
      restart(change.parameter);
    }
  }
  write(arrived, /*rehearses=*/false);
}

}  // namespace tessera::optim
