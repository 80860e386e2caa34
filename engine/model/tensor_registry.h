#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tessera {

/// Lets an operator's kernel, which serves the whole process, find what an engine knows of a
/// tensor. There is one table for each type of `Entry`, and an object's entries last as long as it
/// does.
template <class Entry>
class TensorRegistry {
 public:
  TensorRegistry() = default;
  TensorRegistry(const TensorRegistry&) = delete;
  TensorRegistry& operator=(const TensorRegistry&) = delete;
  ~TensorRegistry() {
    const std::lock_guard lock(table().mutex);
    for (const at::Tensor& tensor : own_) table().entries.erase(tensor.unsafeGetTensorImpl());
  }

  void add(const at::Tensor& tensor, Entry entry) {
    const std::lock_guard lock(table().mutex);
    table().entries.emplace(own_.emplace_back(tensor).unsafeGetTensorImpl(), std::move(entry));
  }

  static std::optional<Entry> find(const at::Tensor& tensor) {
    const std::lock_guard lock(table().mutex);
    const auto found = table().entries.find(tensor.unsafeGetTensorImpl());
    if (found == table().entries.end()) return {};
    return found->second;
  }

 private:
  struct Table {
    std::mutex mutex;
    std::unordered_map<const c10::TensorImpl*, Entry> entries;
  };

  static Table& table() {
    static auto* const instance = new Table;  // An engine may be a global.
    return *instance;
  }

  std::vector<at::Tensor> own_;
};

}  // namespace tessera
