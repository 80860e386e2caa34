#include "engine/optim/state.h"

#include <ATen/ops/scalar_tensor.h>

#include <map>

#include "tessera/error.h"
#include "zero/comm/message.h"
#include "zero/intercept/intercept.h"

namespace tessera::optim {
namespace {

/// A change without the elements of its larger tensors.
std::string outline_of(const StateChange& change) {
  std::vector<std::vector<int64_t>> shapes;
  std::vector<at::ScalarType> dtypes;
  std::vector<double> numbers;
  for (const auto& item : change.values) {
    const at::Tensor& value = item.value();
    shapes.push_back(value.sizes().vec());
    dtypes.push_back(value.scalar_type());
    numbers.push_back(value.dim() == 0 ? value.item<double>() : 0);
  }
  return zero::pack(change.parameter, change.kind, change.values.keys(), shapes, dtypes, numbers);
}

StateChange from_outline(const std::string& outline) {
  StateChange change;
  std::vector<std::string> keys;
  std::vector<std::vector<int64_t>> shapes;
  std::vector<at::ScalarType> dtypes;
  std::vector<double> numbers;
  zero::unpack(outline, change.parameter, change.kind, keys, shapes, dtypes, numbers);
  for (size_t i = 0; i < keys.size(); ++i) {
    change.values.insert(keys[i], at::scalar_tensor(numbers[i], dtypes[i]).expand(shapes[i]));
  }
  return change;
}

}  // namespace

std::vector<StateChange> pool_changes(std::vector<StateChange> changes, zero::Shards& shards) {
  std::vector<std::string> outlines;
  outlines.reserve(changes.size());
  for (const StateChange& change : changes) outlines.push_back(outline_of(change));
  const auto all = shards.ranks().order().all_gather("the changes of state", outlines);
  std::map<size_t, std::pair<StateChange, std::string>> chosen;
  for (int rank = 0; rank < shards.ranks().size(); ++rank) {
    outlines = all[rank];
    for (size_t i = 0; i < outlines.size(); ++i) {
      StateChange change =
          rank == shards.ranks().rank() ? std::move(changes[i]) : from_outline(outlines[i]);
      change.from = rank;
      const auto [place, fresh] = chosen.try_emplace(change.parameter, change, outlines[i]);
      auto& [first, outline] = place->second;
      if (fresh || outline == outlines[i]) continue;
      const bool made = change.kind == StateChange::Kind::made;
      if (first.removes() || change.removes() || !(made || first.kind == StateChange::Kind::made)) {
        throw PeerError(c10::str("ranks ", first.from, " and ", rank, " have changed the ",
                                 "optimizer state of \"", shards.parameters()[first.parameter].name,
                                 "\" differently; change it alike, or on one rank alone"));
      }
      if (made) first = std::move(change);
    }
  }
  changes.clear();
  for (auto& entry : chosen) changes.push_back(std::move(entry.second.first));
  return changes;
}

at::Tensor stand_in_tensor(const zero::Parameter& parameter) {
  return parameter.vacant(at::dtype(parameter.unit->full_precision()),
                          "The tessera engine keeps the optimizer state of \"" + parameter.name +
                              "\" elsewhere. Call Engine::get_optimizer_state, "
                              "Engine::set_optimizer_state or Engine::save_checkpoint, and leave "
                              "optimizer->step() to Engine::step.");
}

bool has_values(const at::Tensor& tensor) {
  return !tensor.has_storage() || !zero::is_vacant(*tensor.storage().unsafeGetStorageImpl());
}

void refuse_state(const std::string& whom, const zero::Parameter& parameter,
                  const std::string& cause_and_remedy) {
  throw UsageError("the state of \"" + parameter.name + "\" in " + whom + " " + cause_and_remedy);
}

}  // namespace tessera::optim
