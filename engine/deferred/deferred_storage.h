#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <optional>

#include "engine/deferred/recorded_op.h"

namespace tessera::deferred {

/// A CPU storage that has a recipe in place of memory, until it is materialised.
class DeferredStorage : public c10::StorageImpl {
 public:
  explicit DeferredStorage(Recipe recipe);

  /// The storage of `tensor`, or null if it is not deferred.
  static DeferredStorage* of(const at::Tensor& tensor);
  static DeferredStorage* of(const c10::Storage& any);

  const Recipe& recipe() const { return *recipe_; }
  bool is_materialised() const { return !recipe_; }

  void rewrite(Recipe recipe);
  /// Its contents, for an operator that needs them at once.
  c10::Storage read();
  /// Whether it was written or read so often, as by a loop over its elements, that memory is
  /// cheaper than the recipe.
  bool is_overused() const { return cost_bytes_ > nbytes(); }
  /// Makes it an ordinary storage, for every view of it.
  void materialise();

  void release_resources() override;

 private:
  std::optional<Recipe> recipe_;
  size_t cost_bytes_ = 0;
};

}  // namespace tessera::deferred
