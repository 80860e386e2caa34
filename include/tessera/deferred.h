#pragma once

#include <functional>
#include <optional>

#include "tessera/engine.h"
#include "tessera/export.h"

namespace tessera {

namespace detail {
TESSERA_API void build_deferred(const std::function<ModulePtr()>& build);
}

/// Returns the model that `build` constructs, with no memory behind its parameters yet.
///
/// What the constructor does to them is recorded. `Engine::initialize` replays it one parameter at
/// a time and keeps only each rank's share, or skips it for those that `EngineOptions::weights`
/// fills. Random values depend on rank 0's seed alone, but differ from an ordinary construction's.
///
/// Tensors of up to 65,536 elements, integer tables and those from `torch::tensor` are made as
/// usual. Others have no pointer or accessor while `build` runs, and autograd does not follow what
/// is computed from them. When it returns, all but parameters have their values.
///
/// The result does not depend on the number of ranks. Weights from files are read straight into the
/// config's dtype.
template <class Build>
auto build_deferred(Build&& build) {
  std::optional<decltype(build())> model;
  detail::build_deferred([&] { return ModulePtr(model.emplace(build())); });
  return *model;
}

}  // namespace tessera
