#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <functional>
#include <string>

namespace c10 {
class OperatorHandle;
}

// All that tessera needs of LibTorch's internals to see a model's operators without its help, and
// to take the memory from behind a tensor.
namespace tessera::zero {

/// One operator on its way through the dispatcher, above autocast and autograd.
struct OperatorCall {
  /// Runs it, which replaces its arguments on the stack by its results. The operators that it is
  /// made of are not intercepted.
  void proceed() const;
  /// Calls `visit(tensor, written)` for each defined tensor argument, those in lists included.
  void for_each_tensor(const std::function<void(const at::Tensor&, bool)>& visit) const;

  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
};

using OperatorHandler = void (*)(const OperatorCall&);

/// Sets the handler of every scope that has none of its own.
void set_default_handler(OperatorHandler handler);

/// Sees an operator before any handler does, and returns whether it wants to see more.
using OperatorWatcher = bool (*)(const OperatorCall&);

/// Shows this thread's operators to the process's one watcher, in whatever scope, until it has seen
/// enough. A guard that restores the thread's dispatch keys, as `InferenceMode` does, also ends it.
void watch_operators(OperatorWatcher watcher);

/// While it lives, this thread's operators go to a handler. Those of the autograd threads that work
/// for it go to the default handler.
class InterceptOperators {
 public:
  explicit InterceptOperators(OperatorHandler handler = nullptr);
  InterceptOperators(const InterceptOperators&) = delete;
  InterceptOperators& operator=(const InterceptOperators&) = delete;
  ~InterceptOperators();

 private:
  c10::impl::ForceDispatchKeyGuard restore_keys_;
  OperatorHandler outer_;
};

/// While it lives, nothing is intercepted on this thread.
class PauseInterception {
 public:
  PauseInterception();

 private:
  c10::impl::ExcludeDispatchKeyGuard guard_;
};

/// Drops the memory of `storage` and keeps its size. Any access then throws `message`.
void vacate(c10::StorageImpl& storage, const std::string& message);
bool is_vacant(c10::StorageImpl& storage);

/// A tensor of this shape whose storage is vacated.
at::Tensor vacant_tensor(at::IntArrayRef sizes, at::IntArrayRef strides,
                         const at::TensorOptions& options, const std::string& message);

/// Points `offset` elements into `owner`, and keeps that alive.
c10::DataPtr shared_pointer(const at::Tensor& owner, int64_t offset);

/// Puts `memory` behind `storage`, and so behind every view of it. Undoes `vacate`.
void occupy(c10::StorageImpl& storage, c10::DataPtr memory);

}  // namespace tessera::zero
