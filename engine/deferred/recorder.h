#pragma once

#include <c10/util/intrusive_ptr.h>

#include <vector>

#include "engine/deferred/deferred_storage.h"
#include "zero/intercept/intercept.h"

namespace tessera::deferred {

/// Tensors of up to this many elements are never deferred: little would be saved, and code that
/// reads or fills them through a pointer keeps working.
inline constexpr int64_t kSmallNumel = 1 << 16;

using StorageList = std::vector<c10::weak_intrusive_ptr<DeferredStorage>>;

/// Gives `call` its results, without computing the large ones if it can. The storages that it
/// defers are added to `made`.
void record(const zero::OperatorCall& call, StorageList& made);

}  // namespace tessera::deferred
