#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string>
#include <vector>

#include "offload/range.h"

// Note [Storage]
// A parameter keeps its TensorImpl, by which models and optimizers know it, and has a StorageImpl
// to itself. Only that storage's pointer moves, so views and saved tensors follow it. Within a unit
// the elements lie in the order of the parameter's memory, so every memory format is kept. As in
// LibTorch, views do not follow a `set_data`: they keep the old storage, with a copy of its values.
// Where it is sharded there are none to copy, so that storage goes on following the parameter.
namespace tessera::zero {

class Unit;

/// One of the model's parameters, and its segment of a unit. See Note [Storage].
class Parameter {
 public:
  Parameter(std::string own_name, at::Tensor handle);

  /// The elements of `whole`, which has the parameter's shape, in the order of the unit.
  at::Tensor flatten(const at::Tensor& whole) const;
  /// The reverse, as a view.
  at::Tensor shape(const at::Tensor& flat) const;
  /// A tensor of the parameter's shape without memory. Any access to it throws `message`.
  at::Tensor vacant(const at::TensorOptions& options, const std::string& message) const;

  /// Gives up the parameter's memory, and moves it to this dtype and device. Its storage stays if
  /// `keep_storage` and nothing stands against that.
  void take_over(const at::TensorOptions& options, bool keep_storage);
  /// Points it at its segment of `memory`, a whole unit, which it then keeps alive.
  void bind(const at::Tensor& memory) const;
  /// Any access then throws that it is sharded, or else `message`.
  void unbind() const { unbind(absence_); }
  void unbind(const std::string& message) const;
  /// All that `bind` points at the unit.
  c10::SmallVector<c10::StorageImpl*, 2> storages() const;
  c10::StorageImpl& storage() const { return *home_.storage().unsafeGetStorageImpl(); }

  /// Whether `set_data` or `torch::load` has given it other memory, or another view of its own.
  bool has_moved() const;
  /// For one that has moved. Takes a new storage if other tensors share its own.
  void leave_aliases();
  /// Whether it has been moved to memory that holds no values of its own.
  bool has_moved_to_shards() const;
  void move_back() const { tensor.set_data(home_); }

  std::string name;
  at::Tensor tensor;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  size_t index = 0;  ///< Among all of the engine's.
  Unit* unit = nullptr;
  offload::Range range;
  /// The elements of the unit that its storage spans. See Note [Flat groups].
  int64_t reach = 0;
  /// Of a sharded one, a digest of what this rank has written to it. See Note [Writes to weights].
  uint32_t writes = 0;
  uint32_t adoptions = 0;  ///< Times that it was moved, which its version does not count.
  int64_t steps = 0;       ///< Fused updates that its optimizer state has seen.
  bool updated = false;    ///< By any optimizer, in this run.
  /// Its master rounds to the weight that `Unit::updated_checksum` is of.
  bool master_is_current = false;

 private:
  bool is_in_order(const at::Tensor& whole) const;
  at::Tensor new_home(const at::TensorOptions& options) const;

  at::Tensor home_;
  std::vector<c10::Storage> followers_;  ///< Earlier storages that still follow it.
  std::string absence_;
};

}  // namespace tessera::zero
