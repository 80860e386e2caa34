#pragma once

#include <map>
#include <optional>
#include <span>

#include "engine/inventory.h"

namespace tessera {

/// Freezes parameters by clearing `requires_grad`, and thaws them when their update has come.
class Freezer {
 public:
  explicit Freezer(const Inventory& inventory) : inventory_(inventory) {}

  /// A parameter that was frozen for good stays so, whatever `until` says.
  void freeze(std::span<const size_t> parameters, std::optional<int64_t> until) {
    for (const size_t index : parameters) {
      const at::Tensor& tensor = inventory_.parameters()[index].tensor;
      if (until && (tensor.requires_grad() || thaws_.contains(index))) {
        thaws_[index] = *until;
      } else {
        thaws_.erase(index);
      }
      tensor.set_requires_grad(false);
    }
  }

  void unfreeze(std::span<const size_t> parameters) {
    for (const size_t index : parameters) {
      thaws_.erase(index);
      inventory_.parameters()[index].tensor.set_requires_grad(true);
    }
  }

  void thaw(int64_t applied_updates) {
    std::vector<size_t> due;
    for (const auto& [index, update] : thaws_) {
      if (update <= applied_updates) due.push_back(index);
    }
    unfreeze(due);
  }

  /// By parameter, the update at which it thaws.
  const std::map<size_t, int64_t>& thaws() const { return thaws_; }

 private:
  const Inventory& inventory_;
  std::map<size_t, int64_t> thaws_;
};

}  // namespace tessera
