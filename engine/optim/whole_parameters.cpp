#include "engine/optim/whole_parameters.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <vector>

#include "engine/optim/opaque.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::optim {
namespace {

using zero::Parameter;

struct Placeholders {
  zero::Shards& shards;
  std::unordered_map<c10::StorageImpl*, const Parameter*> parameters = {};
  std::set<c10::StorageImpl*> whole = {};
};

thread_local Placeholders* placeholders = nullptr;

constexpr const char* kPlaceholderMessage =
    "This tensor aliases a parameter as it was while its optimizer was built, and has no values "
    "now. In the optimizer's constructor, read parameters through operators and clone what you "
    "keep.";

void fill_placeholders(const zero::OperatorCall& call) {
  std::vector<c10::StorageImpl*> needed;
  call.for_each_tensor([&](const at::Tensor& tensor, bool written) {
    if (!tensor.has_storage()) return;
    const auto found = placeholders->parameters.find(tensor.storage().unsafeGetStorageImpl());
    if (found == placeholders->parameters.end()) return;
    if (written) {
      throw UsageError("the optimizer's constructor changes \"" + found->second->name +
                       "\"; change it before initialize instead");
    }
    needed.push_back(found->first);
  });
  zero::Shards& shards = placeholders->shards;
  if (!needed.empty()) {
    std::erase_if(placeholders->whole, [&](c10::StorageImpl* storage) {
      if (std::ranges::count(needed, storage) > 0) return false;
      zero::vacate(*storage, kPlaceholderMessage);
      return true;
    });
  }
  for (c10::StorageImpl* storage : needed) {
    if (!placeholders->whole.insert(storage).second) continue;
    const Parameter& parameter = *placeholders->parameters.at(storage);
    shards.ranks().order().run_collectives("the optimizer's use of " + parameter.name, [&] {
      const at::Tensor flat =
          shards.collect_values(parameter, zero::kEveryRank, opaque_device(shards.plan()));
      zero::occupy(*storage, zero::shared_pointer(flat, 0));
    });
  }
  call.proceed();
}

}  // namespace

void with_whole_parameters(zero::Shards& shards, const std::function<void()>& build) {
  Placeholders state{shards};
  std::vector<at::Tensor> stand_ins;
  const auto restore = c10::make_scope_exit([&] {
    placeholders = nullptr;
    for (c10::StorageImpl* storage : state.whole) zero::vacate(*storage, kPlaceholderMessage);
    for (const Parameter& parameter : shards.parameters()) parameter.move_back();
  });
  for (const Parameter& parameter : shards.parameters()) {
    const auto options =
        at::dtype(parameter.unit->full_precision()).device(opaque_device(shards.plan()));
    parameter.tensor.set_data(
        stand_ins.emplace_back(parameter.vacant(options, kPlaceholderMessage)));
    state.parameters[stand_ins.back().storage().unsafeGetStorageImpl()] = &parameter;
  }
  placeholders = &state;
  const zero::InterceptOperators intercept(&fill_placeholders);
  build();
}

}  // namespace tessera::optim
