#include "tessera/deferred.h"

#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/deferred/recorder.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera {
namespace {

using deferred::DeferredStorage;
using deferred::StorageList;

thread_local StorageList* storages_of_build = nullptr;

std::vector<at::Tensor> record_parameters(const std::function<ModulePtr()>& build,
                                          StorageList& storages) {
  storages_of_build = &storages;
  const auto finish = c10::make_scope_exit([] { storages_of_build = nullptr; });
  const zero::InterceptOperators intercept(
      [](const zero::OperatorCall& call) { deferred::record(call, *storages_of_build); });
  const ModulePtr model = build();
  if (!model) throw UsageError("build_deferred: the function returned no model.");
  return model->parameters();
}

// A storage stays deferred only if nothing but parameters can see it: a buffer that aliases a
// weight needs values too.
void materialise_all_but(const std::vector<at::Tensor>& parameters, const StorageList& storages) {
  std::unordered_map<DeferredStorage*, std::unordered_set<const c10::TensorImpl*>> holders;
  for (const at::Tensor& parameter : parameters) {
    DeferredStorage* storage = DeferredStorage::of(parameter);
    if (storage == nullptr) continue;
    holders[storage].insert(parameter.unsafeGetTensorImpl());
    if (parameter.is_view()) holders[storage].insert(parameter._base().unsafeGetTensorImpl());
  }
  const zero::PauseInterception pause;
  for (const auto& weak : storages) {
    const size_t users = weak.use_count();
    const auto storage = weak.lock();
    if (storage && !storage->is_materialised() && users > holders[storage.get()].size()) {
      storage->materialise();
    }
  }
}

}  // namespace

void detail::build_deferred(const std::function<ModulePtr()>& build) {
  if (storages_of_build != nullptr) {
    build();  // Part of a larger model, whose parameters are not known yet.
    return;
  }
  StorageList storages;
  std::vector<at::Tensor> parameters;
  try {
    parameters = record_parameters(build, storages);
  } catch (...) {
    materialise_all_but({}, storages);  // What outlives the constructor, such as a cached table.
    throw;
  }
  materialise_all_but(parameters, storages);
}

}  // namespace tessera
